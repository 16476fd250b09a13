"""Tensors as people pass them. Every view gives bitwise the result of a contiguous copy."""

import pytest
import torch
from support.memory import Guarded

from flash_ext import attn_fwd

from .harness import assert_same, check, each_kernel, make_dlse, make_dout, make_qkv, make_tensors, randn, run
from .option_sets import packed

OPTIONS = {"causal": True, "deterministic": True}


def aligned_copy(x):
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def assert_as_copies(*views, **options):
    copies = [aligned_copy(x) for x in views]
    results = run(*views, poison=True, **OPTIONS, **options)
    assert_same(results, run(*copies, **OPTIONS, **options))
    assert all(x.is_contiguous() for x in results.values())
    assert all(torch.equal(view, copy) for view, copy in zip(views, copies, strict=True)), "an input changed"


def stored_in_order(*order):
    return lambda x: x.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def every_other(dim):
    return lambda x: x.repeat_interleave(2, dim)[(slice(None),) * dim + (slice(None, None, 2),)]


def expanded(dim):
    return lambda x: x.narrow(dim, 0, 1).expand(x.shape)


VIEWS = {
    "heads-first": stored_in_order(0, 2, 1, 3),
    "sequence-first": stored_in_order(1, 0, 2, 3),
    "channels-first": stored_in_order(0, 3, 1, 2),
    "every-other-row": every_other(1),
    "every-other-head": every_other(2),
    "every-other-channel": every_other(3),
    "rows-of-odd-width": lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3],
    "expanded-batch": expanded(0),
    "expanded-rows": expanded(1),
    "expanded-heads": expanded(2),
    "expanded-channels": expanded(3),
    **{f"offset-{n}": lambda x, n=n: Guarded(x, offset=n).tensor for n in (1, 2, 3, 8)},
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dim", [128, 20])
def test_views(device, view, dim, backward):
    tensors = make_tensors(device, backward, lengths=(150, 210), heads=(4, 2), dims=(dim, dim))
    assert_as_copies(*map(VIEWS[view], tensors))


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_packed_sequences(device, view, backward):
    tensors = make_tensors(device, backward, batch=1, lengths=(150, 150), heads=(4, 2))
    offsets = Guarded(torch.tensor([0, 37, 37, 148], dtype=torch.int32, device=device), offset=1).tensor
    assert_as_copies(*map(VIEWS[view], tensors), function=packed, cu_seqlens_q=offsets)


def test_each_input_has_its_own_strides(device, backward):
    q, k, v = make_qkv(device, lengths=(150, 210), heads=(4, 2))
    dout = [VIEWS["every-other-head"](make_dout(q, v))] if backward else []
    assert_as_copies(VIEWS["heads-first"](q), VIEWS["every-other-row"](k), VIEWS["sequence-first"](v), *dout)


def test_slices_of_one_packed_tensor(device, backward):
    projected, _, _ = make_qkv(device, heads=(8, 8))
    q, k, v = projected.split([4, 2, 2], dim=2)
    assert_as_copies(q, k, v, *([make_dout(q, v)] if backward else []))


def test_a_dimension_of_one_may_have_any_stride(device, backward):
    tensors = make_tensors(device, backward, batch=1, lengths=(1, 100), heads=(1, 1))
    assert_as_copies(*(x.as_strided(x.shape, (3, 64 if x.shape[1] > 1 else 5, 7, 1)) for x in tensors))


@each_kernel
def test_heads_first_layout(device, dims, backward):
    tensors = make_tensors(device, backward, lengths=(150, 210), heads=(6, 2), dims=dims)
    dlse = make_dlse(tensors[0]) if backward else None
    results = run(*(x.transpose(1, 2).contiguous() for x in tensors), dlse=dlse, layout="bhsd", **OPTIONS)
    assert all(x.is_contiguous() for x in results.values())
    results = {name: x if name == "lse" else x.transpose(1, 2) for name, x in results.items()}
    assert_same(results, run(*tensors, dlse=dlse, **OPTIONS))


def test_strided_gradient_of_lse(device):
    q, k, v = make_qkv(device, heads=(3, 3))
    assert_as_copies(q, k, v, make_dout(q, v), randn(200, 3, 2, device=device).permute(2, 1, 0))


def test_gradients_of_sums_have_stride_zero(device):
    q, k, v = (x.requires_grad_() for x in make_qkv(device))
    out, lse = attn_fwd(q, k, v, return_lse=True, **OPTIONS)
    (out.sum() + lse.sum()).backward()
    expected = run(q, k, v, torch.ones_like(out), torch.ones_like(lse), **OPTIONS)
    assert_same({"out": out, "lse": lse, "dq": q.grad, "dk": k.grad, "dv": v.grad}, expected)


def test_one_tensor_as_every_input(device, backward):
    x, _, _ = make_qkv(device)
    check(x, x, x, backward, causal=True, scale=0.03)
    assert_as_copies(*[x] * (4 if backward else 3))
