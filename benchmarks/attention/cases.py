"""The shapes that are measured, and the work that each one is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

Pass = Literal["forward", "backward", "both"]
PASSES: tuple[Pass, ...] = ("forward", "backward")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_SHAPE = re.compile(r"{n}x{n}(?:/{n})?x{n}(?:/{n})?x{n}(?:/{n})?(,causal)?".format(n=r"([1-9]\d*)"))


class Inputs(NamedTuple):
    """All are (batch, seq, heads, dim)."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    q_len: int
    k_len: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    causal: bool
    dtype: str = "bf16"

    @classmethod
    def parse(cls, name: str, shape: str) -> "Case":
        """Reads "batch x seq[/key length] x heads[/KV heads] x dim[/V's width][, causal]"."""
        match = _SHAPE.fullmatch(shape.replace(" ", ""))
        if not match:
            raise ValueError(f"cannot read the shape {shape!r}; one that works is '8x2048x32/8x128,causal'")
        batch, *sizes, causal = match.groups()
        q_len, k_len, heads, kv_heads, qk_dim, v_dim = (
            int(size or sizes[i - 1]) for i, size in enumerate(sizes)
        )
        if heads % kv_heads:
            raise ValueError(f"in {shape!r}, the heads must be a multiple of the KV heads")
        if causal and q_len != k_len:
            raise ValueError(
                f"{shape!r} is causal, so its lengths must be equal: SDPA aligns others differently"
            )
        return cls(name, int(batch), q_len, k_len, heads, kv_heads, qk_dim, v_dim, bool(causal))

    @property
    def shape(self) -> str:
        pairs = [(self.q_len, self.k_len), (self.heads, self.kv_heads), (self.qk_dim, self.v_dim)]
        sizes = [str(self.batch), *(str(a) if a == b else f"{a}/{b}" for a, b in pairs)]
        return " x ".join(sizes) + (", causal" if self.causal else "")

    @property
    def label(self) -> str:
        return self.shape if self.name in ("grid", "custom") else f"{self.shape} ({self.name})"

    def flops(self, which: Pass, pairs: float | None = None) -> float:
        """Of the products only. `pairs`, the visible ones of a head, defaults to all, or half if causal."""
        if pairs is None:
            pairs = self.batch * self.q_len * self.k_len / (2 if self.causal else 1)
        forward, backward = self.qk_dim + self.v_dim, 3 * self.qk_dim + 2 * self.v_dim
        return (
            2
            * self.heads
            * pairs
            * {"forward": forward, "backward": backward, "both": forward + backward}[which]
        )

    def random_inputs(self, device: str, seed: int = 0) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*sizes: int) -> torch.Tensor:
            return torch.randn(
                self.batch, *sizes, generator=generator, device=device, dtype=DTYPES[self.dtype]
            )

        return Inputs(
            q=normal(self.q_len, self.heads, self.qk_dim),
            k=normal(self.k_len, self.kv_heads, self.qk_dim),
            v=normal(self.k_len, self.kv_heads, self.v_dim),
            dout=normal(self.q_len, self.heads, self.v_dim),
        )


DENSE_CASES = [
    Case.parse("grid", "16 x 1024 x 32 x 64"),
    Case.parse("grid", "4 x 4096 x 32 x 64"),
    Case.parse("grid", "1 x 16384 x 32 x 64"),
    Case.parse("grid", "16 x 1024 x 32 x 64, causal"),
    Case.parse("grid", "4 x 4096 x 32 x 64, causal"),
    Case.parse("grid", "1 x 16384 x 32 x 64, causal"),
    Case.parse("grid", "16 x 1024 x 16 x 128"),
    Case.parse("grid", "4 x 4096 x 16 x 128"),
    Case.parse("grid", "1 x 16384 x 16 x 128"),
    Case.parse("grid", "16 x 1024 x 16 x 128, causal"),
    Case.parse("grid", "4 x 4096 x 16 x 128, causal"),
    Case.parse("grid", "1 x 16384 x 16 x 128, causal"),
    Case.parse("grid", "16 x 1024 x 8 x 256"),
    Case.parse("grid", "4 x 4096 x 8 x 256"),
    Case.parse("grid", "1 x 16384 x 8 x 256"),
    Case.parse("grid", "16 x 1024 x 8 x 256, causal"),
    Case.parse("grid", "4 x 4096 x 8 x 256, causal"),
    Case.parse("grid", "1 x 16384 x 8 x 256, causal"),
    Case.parse("Qwen3-8B", "8 x 2048 x 32/8 x 128, causal"),
    Case.parse("Llama, long", "1 x 16384 x 32/8 x 128, causal"),
    Case.parse("Phi-3", "4 x 4096 x 32 x 96, causal"),
    Case.parse("head dim 192", "4 x 4096 x 16 x 192, causal"),
    Case.parse("DeepSeek", "2 x 4096 x 32 x 192/128, causal"),
    Case.parse("ViT-L", "64 x 577 x 16 x 64"),
    Case.parse("SigLIP", "32 x 729 x 16 x 72"),
    Case.parse("Flux", "1 x 4608 x 24 x 128"),
    Case.parse("LTX self", "2 x 7392 x 32 x 64"),
    Case.parse("LTX cross", "2 x 7392/128 x 32 x 64"),
]


def select_cases(patterns: Sequence[str], among: Sequence[Case] = DENSE_CASES) -> list[Case]:
    """The cases whose name or shape holds any of the patterns, ignoring spaces and capitals."""

    def matches(case: Case, pattern: str) -> bool:
        return pattern.replace(" ", "").lower() in f"{case.name}:{case.shape}".replace(" ", "").lower()

    for pattern in patterns:
        if not any(matches(case, pattern) for case in among):
            raise ValueError(
                f"no row matches {pattern!r}; give part of a name or shape, like {among[-1].shape!r}"
            )
    return [case for case in among if any(matches(case, pattern) for pattern in patterns)]
