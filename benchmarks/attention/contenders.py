"""Every implementation behind one signature: attend(q, k, v, causal), all in (batch, seq, heads, dim)."""

import contextlib
import functools
import importlib
import importlib.util
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cases import Pass

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], torch.Tensor]

OURS, FA3, CUDNN, FA2 = "flash_ext", "FA3", "cuDNN", "FA2"
EFFICIENT = "efficient"  # SDPA's memory-efficient backend, the only fused one on Turing
DEFAULT_NAMES = (OURS, FA3, CUDNN, FA2)
NAMES = (*DEFAULT_NAMES, EFFICIENT)
HOPPER = (9, 0)  # the only GPUs that FA3 runs on
FULL_FA3_MODULE, FORWARD_FA3_MODULE = "flash_attn_interface", "fa3_fwd_interface"


def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, **options: Any) -> torch.Tensor:
    import flash_ext  # late, so that saved results can be rendered where it is not installed

    return flash_ext.attn_fwd(q, k, v, causal=causal, **options)


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """PyTorch's choice of backend. The transposes are views and GQA is native, so nothing is copied."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.size(1) != k.size(1))
    return out.transpose(1, 2)


def sdpa_limited_to(*backends: SDPBackend) -> Attend:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
        with sdpa_kernel(list(backends)):
            return sdpa(q, k, v, causal)

    return attend


def eager(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """The formula written out in the inputs' type. SDPA's math backend will not do: it upcasts."""
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(3))
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(k.size(1) - q.size(1))
        scores = scores.masked_fill(~visible, -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(dim=-1), v)


def fa3(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, which: Pass) -> torch.Tensor:
    out = fa3_module(which).flash_attn_func(q, k, v, causal=causal)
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


@contextlib.contextmanager
def noting_failure(name: str, failures: dict[str, str]) -> Iterator[None]:
    """Records why a contender cannot run, and lets the others go on."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except Exception as error:
            failures[name] = _reason(error, [str(warning.message) for warning in caught])
    if name in failures and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # a fault in a kernel breaks every later call too
            raise RuntimeError(f"{name} left the GPU unusable: {failures[name]}") from error


def _reason(error: Exception, warned: Sequence[str]) -> str:
    message = str(error).strip() or type(error).__name__
    if message.startswith("No available kernel"):  # SDPA gives the real reason in a warning
        causes = [
            text for text in warned if "not used because" not in text and "runtime disabled" not in text
        ]
        message = causes[0].split(" (Triggered internally")[0] if causes else message
    return message.splitlines()[0]
