"""The merge_attn op. Backward weighs the parts again, so only the inputs are saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import merge as reference
from . import transforms
from .rows import fake_like, implement


def _fake_bwd(
    _dout: Tensor, _dlse: Tensor | None, outs: Sequence[Tensor], lses: Sequence[Tensor], _heads_first: bool
) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty((len(outs), *outs[0].shape)), lses[0].new_empty((len(lses), *lses[0].shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, ctx.heads_first = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*outs, *lses)


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[list[Any], list[Any], None]:
    saved = ctx.saved_tensors
    count = len(saved) // 2
    outs, lses = saved[:count], saved[count:]
    only_lse_was_used = dout is None
    if dout is None:  # Then the outputs play no part, as if they had no columns.
        outs = [out[..., :0] for out in outs]
        dout = outs[0]
    # The op has no derivative of its own, and no rule for a batch of gradients.
    batched = any(x is not None and torch._C._functorch.is_legacy_batchedtensor(x) for x in (dout, dlse))
    in_pytorch = torch.is_grad_enabled() or transforms.are_active() or batched
    compute = reference.merge_attn_bwd if in_pytorch else merge_attn_bwd
    douts, dlses = compute(dout, dlse, outs, lses, ctx.heads_first)
    return [None] * count if only_lse_was_used else list(douts.unbind()), list(dlses.unbind()), None


merge_attn = implement(
    "merge_attn", reference.merge_attn, lambda outs, lses, _: (fake_like(outs[0]), fake_like(lses[0]))
)
merge_attn_bwd = implement("merge_attn_bwd", reference.merge_attn_bwd, _fake_bwd)
torch.library.register_autograd(merge_attn, _backward, setup_context=_save)  # type: ignore[arg-type]
