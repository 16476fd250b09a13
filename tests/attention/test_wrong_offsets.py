"""Offsets of packed sequences that are out of range or out of order."""

import pytest
import torch
from support.memory import Guarded
from support.streams import busy_gpu

import flash_ext

from .harness import AXES, assert_same, each_kernel, make_tensors, run
from .option_sets import packed

TOKENS = 128
# The offsets, the first wrong entry, and the sequences that stay sound.
WRONG = [
    ([0, 100, 50, 128], 2, [(0, 100)]),
    ([0, 64, 999], 2, [(0, 64)]),
    ([-5, 128], 0, []),
    ([0, 2**32 + 5, 64, 128], 1, [(64, 128)]),
    ([0, 30, -(2**31), 60, 90, 129], 2, [(0, 30), (60, 90)]),
]
each_fault = pytest.mark.parametrize(("wrong", "entry", "sound"), WRONG, ids=[str(row[0]) for row in WRONG])
each_side = pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])


def inputs(device, **shape):
    return make_tensors(device, True, batch=1, lengths=(TOKENS, TOKENS), **shape)


def rows_of(results, rows):
    return {
        name: x[..., rows] if name == "lse" else x[:, rows] for name, x in results.items() if name in AXES
    }


def recorded_once(message):
    """Forward, with its error taken, so that backward can run."""

    def function(*tensors, **options):
        results = packed(*tensors, **options)
        with pytest.raises(RuntimeError, match=message):
            flash_ext.check()
        return results

    return function


@each_fault
@each_side
@pytest.mark.parametrize("where", ["host", "checked"])
def test_the_host_refuses_what_it_can_see(device, monkeypatch, where, name, wrong, entry, sound):
    monkeypatch.setenv("FLASH_EXT_CHECK", "true" if where == "checked" else "0")
    offsets = {"cu_seqlens_q": torch.arange(len(wrong))} | {name: torch.tensor(wrong)}
    offsets = {key: x.to(device if where == "checked" else "cpu") for key, x in offsets.items()}
    with pytest.raises(
        ValueError, match=rf"^{name}\[{entry}\] must be between .* 128 .*, got {wrong[entry]}"
    ):
        packed(*inputs(device)[:3], **offsets)


@each_fault
@each_kernel
@pytest.mark.parametrize("general", [False, True], ids=["plain", "general"])
def test_on_the_gpu_wrong_sequences_get_nan_and_the_others_stay_right(
    cuda, dims, general, wrong, entry, sound
):
    guarded = [Guarded(x) for x in inputs(cuda, dims=dims)]
    options = {"causal": True, "deterministic": True}
    options |= {"softcap": 9.0, "sink_logits": torch.ones(2, device=cuda)} if general else {}
    function = recorded_once(
        rf"earlier call of attn_varlen .* cu_seqlens_q\[{entry}\] must be between 0 and 128"
    )
    tensors = [x.tensor for x in guarded]
    results = run(
        *tensors, function=function, poison=True, cu_seqlens_q=torch.tensor(wrong, device=cuda), **options
    )

    is_wrong = torch.ones(TOKENS, dtype=torch.bool, device=cuda)
    for begin, end in sound:
        # With as many sequences, the others empty, the planner adds in the same order.
        offsets = torch.tensor([begin] + [end] * (len(wrong) - 1))
        alone = run(*tensors, function=packed, cu_seqlens_q=offsets, **options)
        assert_same(rows_of(results, slice(begin, end)), rows_of(alone, slice(begin, end)))
        is_wrong[begin:end] = False
    assert all(x.isnan().all() for x in rows_of(results, is_wrong).values())
    for x in guarded:
        x.assert_intact()


def test_a_wrong_offset_of_the_keys_reaches_its_queries_and_a_summed_dq(cuda):
    tensors = make_tensors(cuda, True, batch=1, lengths=(200, 4000))
    offsets = {"cu_seqlens_q": [0, 100, 200], "cu_seqlens_k": [0, 2000, 4001]}
    offsets = {name: torch.tensor(x, device=cuda) for name, x in offsets.items()}
    results = run(*tensors, function=recorded_once(r"cu_seqlens_k\[2\] .*got 4001"), **offsets)
    for name in ("out", "dq", "dk", "dv"):
        first, second = results[name].chunk(2, dim=1)
        assert first.isfinite().all() and second.isnan().all(), name


def test_compiled_code_checks_too(device):
    q, k, v, _ = inputs(device)
    attend = torch.compile(packed, fullgraph=True, backend="aot_eager")
    for where in {device, "cpu"}:
        attend(q, k, v, cu_seqlens_q=torch.tensor([0, 64, 128], device=where))
        with pytest.raises(ValueError if where == "cpu" else RuntimeError, match=r"cu_seqlens_q\[2\]"):
            attend(q, k, v, cu_seqlens_q=torch.tensor([0, 64, 999], device=where))
            flash_ext.check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_offsets_on_the_host_may_change_once_the_call_returns(device, dtype):
    q, k, v, dout = inputs(device)
    offsets = torch.tensor([0, 50, 128], dtype=dtype, pin_memory=device == "cuda")
    expected = run(q, k, v, dout, function=packed, cu_seqlens_q=offsets)
    with busy_gpu(device):
        out, _ = packed(q.requires_grad_(), k, v, cu_seqlens_q=offsets)
        offsets[1] = 100
    assert torch.equal(out, expected["out"])
    assert torch.equal(torch.autograd.grad(out, q, dout)[0], expected["dq"])


def test_a_setting_that_means_neither_on_nor_off_is_refused(device, monkeypatch):
    monkeypatch.setenv("FLASH_EXT_CHECK", "maybe")
    with pytest.raises(ValueError, match="FLASH_EXT_CHECK must be one of 1, true"):
        flash_ext.attn_fwd(
            *inputs(device)[:3], key_range=torch.zeros(1, TOKENS, 2, dtype=torch.int32, device=device)
        )
