"""Generates a video with diffusers' LTX-Video pipeline on flash_ext, and saves it as a GIF."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import LTXPipeline
from diffusers.utils import export_to_gif

import flash_ext


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.generate_video", description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="Lightricks/LTX-Video", help="a name or a folder")
    parser.add_argument("--frames", type=int, default=97, help="a multiple of 8, plus 1")
    parser.add_argument("--size", type=int, nargs=2, default=(704, 512), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("results/video.gif"), help="a new .gif file")
    arguments = parser.parse_args(argv)
    if arguments.out.exists() or arguments.out.suffix != ".gif":
        parser.error(f"--out must name a new .gif file, not {arguments.out}")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    pipeline = LTXPipeline.from_pretrained(arguments.model, torch_dtype=torch.bfloat16)
    print(flash_ext.patch(pipeline))
    pipeline.to("cuda" if torch.cuda.is_available() else "cpu")

    width, height = arguments.size
    video = pipeline(
        arguments.prompt,
        width=width,
        height=height,
        num_frames=arguments.frames,
        num_inference_steps=arguments.steps,
        generator=torch.Generator().manual_seed(0),
    ).frames[0]
    export_to_gif(video, str(arguments.out), fps=25)
    print(f"Saved {arguments.out}")


if __name__ == "__main__":
    main()
