"""Trains a small GPT on real text through attn_fwd and through SDPA, and compares the loss curves.

Both runs start from the same weights and see the same batches, so only attention's rounding sets them
apart. On a GPU they use bf16 autocast; on CPU the model is smaller and runs in fp32. The curves are saved
as JSON, with a plot beside it.
"""

import argparse
import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tqdm import trange  # type: ignore[import-untyped]

import flash_ext
from benchmarks.attention.contenders import eager, sdpa
from benchmarks.reporting import describe_machine, machine_facts, new_result_path, save_json

from .gpt import GPT, Attention
from .text import TEXT_HELP, load_text

BASELINE = "SDPA"
ATTENTIONS: dict[str, Attention] = {
    "flash_ext": partial(flash_ext.attn_fwd, causal=True),
    BASELINE: partial(sdpa, causal=True),
    "eager": partial(eager, causal=True),
}
PEAK_LEARNING_RATE = 1e-3
PROGRESS_EVERY = 20  # reading the loss waits for the GPU


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int
    batch: int
    context: int
    layers: int
    heads: int
    seed: int = 0


GPU_DEFAULTS = Settings(steps=300, batch=16, context=512, layers=4, heads=4)
CPU_DEFAULTS = Settings(steps=100, batch=8, context=128, layers=2, heads=2)


def learning_rate_factor(step: int, steps: int) -> float:
    """Warms up over the first tenth, under a cosine decay to a tenth."""
    return min(1.0, 10 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(name: str, data: torch.Tensor, settings: Settings) -> list[float]:
    """The loss at every step."""
    torch.manual_seed(settings.seed)
    model = GPT(settings.layers, settings.heads, ATTENTIONS[name]).to(data.device)
    windows = data.unfold(0, settings.context + 1, 1)
    starts = torch.randint(len(windows), (settings.steps, settings.batch)).to(data.device)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_LEARNING_RATE, (0.9, 0.95), fused=data.is_cuda)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, partial(learning_rate_factor, steps=settings.steps)
    )

    losses = []
    progress = trange(settings.steps, desc=f"{name:9}", unit="step", mininterval=0.5)
    for step in progress:
        tokens = windows[starts[step]]
        with torch.autocast(data.device.type, torch.bfloat16, enabled=data.is_cuda):
            logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if (settings.steps - 1 - step) % PROGRESS_EVERY == 0:
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return torch.stack(losses).tolist()


def describe_curve(name: str, curves: dict[str, list[float]]) -> str:
    losses = torch.tensor(curves[name], dtype=torch.float64)
    tail = max(len(losses) // 10, 1)
    text = f"{name}: loss {losses[0]:.4f} at first, {losses[-tail:].mean():.4f} over the last {tail} steps"
    if name == BASELINE:
        return text
    gaps = (losses - torch.tensor(curves[BASELINE], dtype=torch.float64)).abs()
    return f"{text}; differs from {BASELINE} by {gaps.mean():.2g} on average and {gaps.max():.2g} at most"


def save_plot(curves: dict[str, list[float]], caption: str, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    loss_panel, gap_panel = figure.subplots(2, 1, sharex=True, height_ratios=(3, 1))
    styles = {"flash_ext": ("#d55e00", 2.6), BASELINE: ("#003f66", 0.9), "eager": ("#a8a8a8", 0.9)}
    for name, losses in curves.items():
        color, width = styles[name]
        loss_panel.plot(losses, color=color, linewidth=width, label=name)
        if name != BASELINE:
            gaps = [loss - baseline for loss, baseline in zip(losses, curves[BASELINE], strict=True)]
            gap_panel.plot(gaps, color=color, linewidth=0.9)
    loss_panel.set_ylabel("training loss, nats a byte")
    loss_panel.legend(frameon=False)
    gap_panel.set(xlabel="step", ylabel=f"minus {BASELINE}")
    for panel in (loss_panel, gap_panel):
        panel.grid(color="#e4e4e4")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(caption, fontsize=8)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.train_gpt", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help=TEXT_HELP)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--eager",
        action="store_true",
        help="add a run through eager attention, to show what rounding alone does",
    )
    add("--out", type=Path, metavar="JSON", help="default: a new file in results/")
    names = [field.name for field in dataclasses.fields(Settings)]
    for name in names:
        add(
            f"--{name}",
            type=int,
            help=f"default: {getattr(GPU_DEFAULTS, name)} on a GPU, {getattr(CPU_DEFAULTS, name)} on CPU",
        )
    args = parser.parse_args(argv)

    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    for name, value in given.items():
        if value < 1 and name != "seed":
            parser.error(f"--{name} must be at least 1, got {value}")
    settings = dataclasses.replace(CPU_DEFAULTS if args.device == "cpu" else GPU_DEFAULTS, **given)
    text = load_text(args.text).encode()
    if len(text) <= settings.context:
        parser.error(f"--text has {len(text)} bytes; it needs more than the context, {settings.context}")
    path = new_result_path(args.out, "train_gpt")

    machine = machine_facts(args.device)
    print(f"{settings} on {len(text):,} bytes of text\n{describe_machine(machine)}", flush=True)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(args.device, torch.int64)
    curves = {name: train(name, data, settings) for name in ATTENTIONS if args.eager or name != "eager"}

    save_json(path, {"machine": machine, "settings": dataclasses.asdict(settings), "losses": curves})
    print("\n".join(describe_curve(name, curves) for name in curves))
    save_plot(curves, describe_machine(machine), path.with_suffix(".png"))
    print(f"Curves: {path}\nPlot: {path.with_suffix('.png')}")
    return int(not all(math.isfinite(loss) for losses in curves.values() for loss in losses))


if __name__ == "__main__":
    raise SystemExit(main())
