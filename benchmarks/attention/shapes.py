"""Times trained biases, short sequences, narrow heads and odd lengths beside every peer that runs them.

A shape is batch x seq x heads/KV heads x dim, in bf16. A bias is one for each head, shared by the batch,
unless it is full. The gradient of a trained one is checked and timed with the others.
"""

import argparse
from functools import partial

from ..results import Ratio, Run
from .cases import Case, Pass
from .feature_cases import UNCAPPED, Feature, fp32_bias, head_masks, plain, softcap, trained_bias
from .race import PEERS, TITLES, add_race_arguments, race

SCHEDULE = {"rounds": 5, "burst_seconds": 2e-3}  # There are some 200 contenders.
SHAPES = [
    Feature(Case.parse(name, shape), make)
    for name, shape, make in (
        ("Swin, trained bias", "2048 x 49 x 4 x 32", trained_bias),
        ("AlphaFold, trained bias", "256 x 256 x 4 x 32", trained_bias),
        ("T5, trained bias", "16 x 512 x 12 x 64", trained_bias),
        ("full trained bias", "4 x 1024 x 16 x 64", partial(trained_bias, shared=False)),
        ("BEiT, fp32 bias", "64 x 197 x 12 x 64", fp32_bias),
        ("a mask for each head", "4 x 1023 x 16 x 64", head_masks),
        ("softcap", "4 x 2048 x 32/16 x 128, causal", softcap),
        ("short", "4096 x 49 x 4 x 32", plain),
        ("shortest", "8192 x 16 x 8 x 64", plain),
        ("short", "256 x 128 x 12 x 64", plain),
        ("narrow", "8 x 2048 x 16 x 16", plain),
        ("narrow", "8 x 2048 x 16 x 32", plain),
        ("narrow", "8 x 2048 x 16 x 48", plain),
        ("odd length", "16 x 1500 x 20 x 64", plain),
        ("odd length", "3 x 3000 x 28/4 x 128, causal", plain),
        ("one KV head", "1 x 4096 x 32/1 x 128, causal", plain),
    )
]

_LEVEL = Ratio("Over best peer", PEERS, least_row=1)
_SHORTEST = Ratio("On 16 tokens", PEERS, least_row=2.5, only="shortest")
RATIOS: dict[Pass, list[Ratio]] = {
    "forward": [_LEVEL, _SHORTEST, Ratio("Speed with softcap", [UNCAPPED], least_row=0.8, only="softcap")],
    "backward": [_LEVEL, _SHORTEST],
    "both": [_LEVEL, Ratio("With a trained bias", PEERS, least_row=1.5, only="trained bias")],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_race_arguments(parser, list(TITLES))


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    race(SHAPES, RATIOS, args, run, device, **SCHEDULE)
