"""flash_ext behind PyTorch's scaled_dot_product_attention."""

import functools

import pytest
import torch
from torch.nn import attention, functional
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext.integrations import pytorch
from tests.attention import harness
from tests.attention.test_offsets import assert_dq_is_accurate, with_offsets

from .flash_op import activated, counted_ops

FLASH_OP = torch.ops.aten._scaled_dot_product_flash_attention.default
ORDERS = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}


@pytest.fixture
def active(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("PyTorch chooses flash attention from sm_80 on")
    with activated(device):
        yield


def stored_as(order, x):
    """Each of these permutations is its own inverse."""
    return x.permute(ORDERS[order]).contiguous().permute(ORDERS[order])


def sdpa(q, k, v, causal=False, **options):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True, **options)
    return out.transpose(1, 2), torch.empty(0)


def run(*tensors, function=sdpa, **options):
    results = harness.run(*tensors, function=function, **options)
    del results["lse"]
    return results


def test_registering_activates_nothing_and_restoring_undoes_activation():
    def cuda_kernels():
        dumps = (torch._C._dispatch_dump(FLASH_OP.name() + suffix) for suffix in ("", "_backward"))
        return [[line for line in dump.splitlines() if line.startswith("CUDA:")] for dump in dumps]

    before = cuda_kernels()
    pytorch.register()
    assert "flash_ext" in attention.list_flash_attention_impls() and cuda_kernels() == before
    with activated("cuda"):
        assert attention.current_flash_attention_impl() == "flash_ext"
        assert all(now != then for now, then in zip(cuda_kernels(), before, strict=True))
    assert cuda_kernels() == before


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"lengths": (70, 70), "heads": (4, 2)}, {"causal": True}),
        ({"lengths": (33, 90)}, {"scale": 0.3}),
        ({"lengths": (1, 90)}, {}),
    ],
    ids=["causal-gqa", "cross", "decode"],
)
def test_output_and_gradients(device, active, order, shape, options):
    tensors = [stored_as(order, x) for x in harness.make_tensors(device, True, **shape)]
    with counted_ops() as counts:
        results = run(*tensors, **options)
    decodes = {"attn_fwd": 1} if shape["lengths"][0] == 1 else {}
    assert counts == decodes | {"attn_fwd_train": 1, "attn_bwd": 1}
    harness.assert_meet_rule(results, *harness.expectations(*tensors, **options))


@pytest.mark.parametrize("how", ["eager", "compiled", "checkpointed", "offloaded"])
def test_dq_stays_accurate_with_offsets(device, active, how):
    def offloaded(**inputs):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            return sdpa(**inputs)

    function = {
        "eager": sdpa,
        "compiled": torch.compile(sdpa, backend="inductor" if device == "cuda" else "aot_eager"),
        "checkpointed": functools.partial(checkpoint, sdpa, use_reentrant=False),
        "offloaded": offloaded,
    }[how]
    tensors = with_offsets(device)
    run(*tensors, function=function)
    with counted_ops() as counts:
        results = run(*tensors, function=function)
    assert_dq_is_accurate(results["dq"], *harness.expectations(*tensors))
    assert counts["attn_fwd_train"] == (2 if how in ("checkpointed", "offloaded") else 1)


@pytest.mark.parametrize("order", [*ORDERS, "packed"])
def test_results_are_laid_out_as_aten_declares(device, active, order):
    q, k, v = harness.make_qkv(device, lengths=(24, 24))
    tensors = (
        torch.stack((q, k, v), 2).unbind(2) if order == "packed" else [stored_as(order, x) for x in (q, k, v)]
    )

    def both_passes(q, k, v):
        out, lse, _, _, q_len, k_len, seed, unused, debug_mask = FLASH_OP(q, k, v)
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_backward(
            out, q, k, v, out, lse, None, None, q_len, k_len, 0.0, False, seed, unused
        )
        return [(x.shape, x.stride(), x.dtype) for x in (out, lse, seed, unused, debug_mask, *gradients)]

    tensors = [x.transpose(1, 2) for x in tensors]
    on_meta = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]
    assert both_passes(*tensors) == both_passes(*on_meta)


def test_the_op_aligns_causal_masks_bottom_right_and_returns_lse(device, active):
    """torch.nn.attention.bias.causal_lower_right calls it so. The first 30 queries see no key."""
    tensors = harness.make_tensors(device, True, lengths=(70, 40))

    def direct(q, k, v, causal):
        out, lse, *_ = FLASH_OP(*(x.transpose(1, 2) for x in (q, k, v)), 0.0, causal)
        return out.transpose(1, 2), lse

    results = harness.run(*tensors, function=direct, causal=True)
    harness.assert_meet_rule(results, *harness.expectations(*tensors, causal=True))


def test_backward_drops_what_forward_dropped(device, active):
    tensors = harness.make_tensors(device, True, lengths=(40, 40))
    torch.manual_seed(3)
    results = run(*tensors, dropout_p=0.25)
    torch.manual_seed(3)
    seed = torch.randint(2**63 - 1, (2,), device=device)[:1]
    same_seed = run(*tensors, function=harness.ours, dropout_p=0.25, dropout_seed=seed)
    assert torch.equal(results["out"], same_seed["out"])
    # Only the rounding of lse differs. Another mask would change gradients by about their own size.
    for name in ("dq", "dk", "dv"):
        error = (results[name].float() - same_seed[name]).norm() / same_seed[name].float().norm()
        assert error < torch.finfo(results[name].dtype).eps, name
    assert not torch.equal(run(*tensors, dropout_p=0.25)["out"], results["out"])


def test_compiled_graphs_run_the_override(device, active):
    tensors = harness.make_tensors(device, True, lengths=(40, 40))
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    results = run(*tensors, function=compiled, causal=True)
    with counted_ops() as counts:
        run(*tensors, function=compiled, causal=True)
    torch.compiler.reset()
    assert counts == {"attn_fwd_train": 1, "attn_bwd": 1}
    harness.assert_same(results, run(*tensors, causal=True))


def test_what_it_cannot_honour_raises(device, active):
    q, k, v = (x.transpose(1, 2) for x in harness.make_qkv(device, lengths=(8, 8)))
    with pytest.raises(NotImplementedError, match="return_debug_mask"):
        FLASH_OP(q, k, v, 0.5, False, True)
    with pytest.raises(ValueError, match="scale must be positive"):
        FLASH_OP(q, k, v, scale=-1.0)
    assert torch.equal(FLASH_OP(q, k, v)[0], flash_ext.attn_fwd(q, k, v, layout="bhsd"))
