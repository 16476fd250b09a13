"""Every implementation behind one signature: attend(q, k, v, causal), all in (batch, seq, heads, dim)."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..results import OURS
from .cases import Pass

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], torch.Tensor]

FA3, CUDNN, FA2 = "FA3", "cuDNN", "FA2"
EFFICIENT = "efficient"  # SDPA's memory-efficient backend, the only fused one on Turing
DEFAULT_NAMES = (OURS, FA3, CUDNN, FA2)
NAMES = (*DEFAULT_NAMES, EFFICIENT)
FULL_FA3_MODULE, FORWARD_FA3_MODULE = "flash_attn_interface", "fa3_fwd_interface"


def is_hopper(device: str) -> bool:
    """FA3 runs on nothing else, so its figures are estimated for nothing else."""
    return device == "cuda" and torch.cuda.get_device_capability() == (9, 0)


def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, **options: Any) -> torch.Tensor:
    import flash_ext  # late, so that saved results can be rendered where it is not installed

    return flash_ext.attn_fwd(q, k, v, causal=causal, **options)


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, **options: Any) -> torch.Tensor:
    """PyTorch's choice of backend. The transposes are views and GQA is native, so nothing is copied."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=q.size(1) != k.size(1), **options
    )
    return out.transpose(1, 2)


def sdpa_limited_to(*backends: SDPBackend, **options: Any) -> Attend:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
        with sdpa_kernel(list(backends)):
            return sdpa(q, k, v, causal, **options)

    return attend


def eager(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """The formula written out in the inputs' type. SDPA's math backend will not do: it upcasts."""
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(3))
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(k.size(1) - q.size(1))
        scores = scores.masked_fill(~visible, -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(dim=-1), v)


def fa2(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    offsets: Sequence[torch.Tensor | None] = (None, None),
    longest: Sequence[int] = (),
    **window: int,
) -> torch.Tensor:
    """The op behind SDPA. It takes offsets and windows too, and aligns a causal mask at the end."""
    sizes = (*offsets, *(longest or (q.size(1), k.size(1))))
    return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, causal, False, **window)[0]


def fa3(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, which: Pass, **options: Any
) -> torch.Tensor:
    out = fa3_module(which).flash_attn_func(q, k, v, causal=causal, **options)
    return out[0] if isinstance(out, tuple) else out  # older releases also return the LSE


@functools.cache
def fa3_module(which: Pass) -> Any:
    modules = [FULL_FA3_MODULE, FORWARD_FA3_MODULE] if which == "forward" else [FULL_FA3_MODULE]
    for module in modules:
        if importlib.util.find_spec(module):
            return importlib.import_module(module)
    remedy = "pip install fa3-fwd" if which == "forward" else "backward needs FA3 built from source"
    raise ImportError(f"not installed ({remedy})")


def dense_contenders(names: Sequence[str], which: Pass) -> dict[str, Attend]:
    known: dict[str, Attend] = {
        OURS: ours,
        FA3: functools.partial(fa3, which=which),
        CUDNN: sdpa_limited_to(SDPBackend.CUDNN_ATTENTION),
        FA2: sdpa_limited_to(SDPBackend.FLASH_ATTENTION),
        EFFICIENT: sdpa_limited_to(SDPBackend.EFFICIENT_ATTENTION),
    }
    return {name: known[name] for name in names}
