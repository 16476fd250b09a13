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

FA3, FA4, CUDNN, FA2 = "FA3", "FA4", "cuDNN", "FA2"
EFFICIENT = "efficient"  # SDPA's memory-efficient backend, the only fused one on Turing
DEFAULT_NAMES = (OURS, FA3, FA4, CUDNN, FA2)
NAMES = (*DEFAULT_NAMES, EFFICIENT)
FULL_FA3_MODULE, FORWARD_FA3_MODULE = "flash_attn_interface", "fa3_fwd_interface"
FA4_MODULE = "flash_attn.cute"
SDPA_BACKENDS = {
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    FA2: SDPBackend.FLASH_ATTENTION,
    EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}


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


def sdpa_peers(*names: str, **options: Any) -> dict[str, Attend]:
    return {name: sdpa_limited_to(SDPA_BACKENDS[name], **options) for name in names}


def trusted_sdpa(**options: Any) -> Attend:
    """Whichever backend runs first. cuDNN is left out because it compiles for each shape."""
    return sdpa_limited_to(SDPA_BACKENDS[FA2], SDPA_BACKENDS[EFFICIENT], SDPBackend.MATH, **options)


def eager(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, softcap: float | None = None
) -> torch.Tensor:
    """The formula written out in the inputs' type. SDPA's math backend will not do: it upcasts."""
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(3))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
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


def flash_attention(
    name: str, function: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, **options: Any
) -> torch.Tensor:
    """Calls FA3 or FA4, whose functions and keywords have the same names."""
    module = fa4_module() if name == FA4 else fa3_module("backward" if q.requires_grad else "forward")
    out = getattr(module, function)(q, k, v, causal=causal, **options)
    return out[0] if isinstance(out, tuple) else out  # FA4 and older releases of FA3 also return the LSE


fa3 = functools.partial(flash_attention, FA3, "flash_attn_func")


def flash_peers(function: str = "flash_attn_func", **options: Any) -> dict[str, Attend]:
    return {name: functools.partial(flash_attention, name, function, **options) for name in (FA3, FA4)}


@functools.cache
def fa3_module(which: Pass) -> Any:
    modules = [FULL_FA3_MODULE, FORWARD_FA3_MODULE] if which == "forward" else [FULL_FA3_MODULE]
    for module in modules:
        if importlib.util.find_spec(module):
            return importlib.import_module(module)
    remedy = "pip install fa3-fwd" if which == "forward" else "backward needs FA3 built from source"
    raise ImportError(f"not installed ({remedy})")


def fa4_module() -> Any:
    try:
        return importlib.import_module(FA4_MODULE)
    except ModuleNotFoundError as error:
        if not FA4_MODULE.startswith(str(error.name)):
            raise  # It is there, and lacks a package of its own.
        raise ImportError("not installed (pip install --pre flash-attn-4)") from error


def dense_contenders(names: Sequence[str] = NAMES) -> dict[str, Attend]:
    known: dict[str, Attend] = {OURS: ours, **flash_peers(), **sdpa_peers(*SDPA_BACKENDS)}
    return {name: known[name] for name in names}
