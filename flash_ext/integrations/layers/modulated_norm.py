"""A norm without a weight that is scaled and shifted by its owner, as in diffusion transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._unserved.handing_back import serve
from ...rows import ada_norm
from ..forwards import PATCHED_ALREADY, why_taken
from . import rms_norm
from .calling import run_kernel

OPERATION = "the modulation"


@dataclass(frozen=True)
class ModulatedNorm:
    eps_name: str
    kind: str = "rms"
    widens_under_autocast: bool = False  # on CUDA, to fp32

    def __call__(self, norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """norm(x) * (1 + scale) + shift"""
        return serve(OPERATION, self._promoted, _written_out, norm, x, scale, shift)

    def in_fp32(self, norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """The same from x in fp32, rounded to x's type."""
        return serve(OPERATION, self._fused, _written_out_in_fp32, norm, x, scale, shift)

    def _promoted(self, norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
        widened = self.widens_under_autocast and x.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.promote_types(x.dtype, torch.float32 if widened else scale.dtype)
        return self._fused(norm, x.to(dtype), scale, shift)

    def _fused(self, norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
        return run_kernel(ada_norm, x, scale, shift, eps=rms_norm.eps_of(norm, self.eps_name), kind=self.kind)


def _written_out(norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return norm(x) * (1 + scale) + shift


def _written_out_in_fp32(norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return _written_out(norm, x.float(), scale, shift).type_as(x)


def match_norms(*norms: nn.Module) -> ModulatedNorm | None:
    """None unless all are one kind of norm without a weight."""
    first, *others = map(_match_norm, norms)
    return first if all(other == first for other in others) else None


def width_for(norm: nn.Module) -> int:
    """Of test inputs. A norm that names no width takes any."""
    shape = getattr(norm, "normalized_shape", None) or 48
    return shape if isinstance(shape, int) else shape[0]


def _match_norm(norm: nn.Module) -> ModulatedNorm | None:
    fused = rms_norm.match(norm)[0] if why_taken(norm) in (None, PATCHED_ALREADY) else None
    if fused is None or fused.weighted or fused.autocast_type not in ("input", "fp32"):
        return None
    kind = "layer" if isinstance(fused, rms_norm.FusedLayerNorm) else "rms"
    return ModulatedNorm(fused.eps_name, kind, fused.autocast_type == "fp32")
