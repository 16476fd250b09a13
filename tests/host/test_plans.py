"""Kernels, splits and workspaces for described GPUs, and what explain() makes of them."""

from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch
from attention.harness import KERNEL_DIMS, each_kernel

from flash_ext._ops.library import BuildInfo
from flash_ext.attention.checks import Sizes
from flash_ext.attention.explanation import explain_on
from flash_ext.reference.attention import Options

from .described import A100, B200, H100, MIB, RTX_4090, RTX_5090, T4, V100, cluster_size, host, plans, problem


def test_the_narrowest_kernel_that_fits_is_chosen():
    for dims in product(range(8, 513, 8), repeat=2):
        fitting = [kernel for kernel in KERNEL_DIMS if kernel[0] >= dims[0] and kernel[1] >= dims[1]]
        assert host.choose_kernel(problem(dims=dims), H100).head_dims == min(fitting, key=sum)


@pytest.mark.parametrize(
    ("gpu", "shape", "reason"),
    [
        (T4, {"dtype": "bf16"}, "use fp16"),
        (V100, {}, "need sm_75 or newer, and this GPU is sm_70"),
        (H100, {"dtype": "fp32"}, "not fp32"),
        (H100, {"dims": (520, 64)}, "the limit is 512"),
        (H100, {"dims": (576, 512)}, "576 for a cache's keys whose first channels are its values"),
        (T4, {"dims": (264, 64)}, "more shared memory than the 64 KB"),
    ],
    ids=["bf16-on-t4", "v100", "fp32", "too-wide", "no-cache", "wide-on-t4"],
)
def test_a_refusal_says_why(gpu, shape, reason):
    with pytest.raises(RuntimeError, match=reason):
        host.choose_kernel(problem(**shape), gpu)


@pytest.mark.parametrize(
    ("gpu", "forced", "family", "arch"),
    [
        (T4, "", 75, 75),
        (A100, "", 80, 80),
        (RTX_4090, "", 86, 80),
        (H100, "", 90, 90),
        (B200, "", 80, 80),
        (RTX_5090, "", 86, 80),
        (H100, "75", 75, 75),
        (H100, "80", 80, 80),
        (H100, "86", 86, 80),
    ],
)
def test_the_gpu_or_the_variable_picks_the_family(gpu, forced, family, arch, monkeypatch):
    monkeypatch.setenv("FLASH_EXT_FORCE_ARCH", forced)
    kernel = host.choose_kernel(problem(), gpu)
    assert (kernel.name, kernel.arch) == (f"hdim128_fp16_sm{family}", arch)


@pytest.mark.parametrize(
    ("gpu", "forced", "choices"),
    [
        (T4, "80", "75"),
        (RTX_4090, "80", "86, 75"),
        (B200, "90", "80, 86, 75"),
        (H100, "8.0", "90, 80, 86, 75"),
    ],
)
def test_a_family_that_the_gpu_cannot_run_is_refused(gpu, forced, choices, monkeypatch):
    monkeypatch.setenv("FLASH_EXT_FORCE_ARCH", forced)
    with pytest.raises(RuntimeError, match=f"FLASH_EXT_FORCE_ARCH is '{forced}'.* one of {choices}$"):
        host.choose_kernel(problem(), gpu)


@each_kernel
@pytest.mark.parametrize("gpu", [T4, A100, RTX_4090], ids=["t4", "a100", "rtx4090"])
def test_older_gpus_start_a_cta_for_each_item_and_make_each_gradient_once(gpu, dims):
    forward, backward = plans(gpu, batch=4, lengths=(4096, 4096), heads=(16, 16), dims=dims, window=(-1, 0))
    for plan in [forward, *backward.launches]:
        assert plan.ctas == len(plan.order) and not plan.order.draws_tickets
    assert sorted(", ".join(plan.gradients for plan in backward.launches).split(", ")) == ["dk", "dq", "dv"]


@each_kernel
def test_a_large_problem_fills_the_gpu_and_makes_each_gradient_once(dims):
    shape = {"batch": 4, "lengths": (4096, 4096), "heads": (16, 16), "window": (-1, 0)}
    forward, backward = plans(**shape, dims=dims, has_key_range=dims[0] >= 256)  # That rules out chunks.
    assert all(
        plan.ctas == 132 // cluster_size(dims) and plan.order.draws_tickets
        for plan in [forward, *backward.launches]
    )
    assert sorted(", ".join(plan.gradients for plan in backward.launches).split(", ")) == ["dk", "dq", "dv"]
    assert backward.splits == 1


@each_kernel
@pytest.mark.parametrize("gpu", [A100, H100], ids=["a100", "h100"])
def test_on_hopper_later_launches_take_sms_as_they_come_free(gpu, dims):
    forward, backward = plans(gpu, lengths=(16384, 16384), sequences=4, dims=dims, deterministic=True)
    first, *later = backward.launches
    assert not (forward.overlaps_previous or first.overlaps_previous)
    assert {(plan.overlaps_previous, plan.order.draws_tickets) for plan in later} == {(gpu is H100,) * 2}


@pytest.mark.parametrize("gpu", [H100, A100], ids=["H100", "A100"])
def test_the_launch_for_deltas_has_the_tiles_of_dq_and_may_stay_idle(gpu):
    _, backward = plans(gpu, batch=4, lengths=(4096, 4096), deterministic=True)
    deltas, dq = backward.deltas, backward.launches[0]
    assert (deltas.tile_rows, deltas.tile_cols, deltas.ctas) == (dq.tile_rows, dq.tile_cols, dq.ctas)
    assert "has_work" in deltas.parts and "has_work" not in dq.parts
    assert not (deltas.overlaps_previous or dq.overlaps_previous)


def test_three_consumers_take_no_turns_under_a_narrow_window():
    def takes_turns(dim, window, length=8192):
        return plans(lengths=(length, length), dims=(dim, dim), window=window, general=True)[0].takes_turns

    assert not takes_turns(64, (127, 0))
    assert takes_turns(128, (127, 0)) and takes_turns(64, (2000, 0)) and takes_turns(64, (-1, -1), length=100)


@each_kernel
def test_few_key_blocks_are_split_until_the_gpu_is_busy(dims):
    _, backward = plans(batch=1, lengths=(16384, 128), heads=(8, 2), dims=dims)
    assert backward.splits > 1
    assert all(plan.ctas * cluster_size(dims) > 132 // 2 for plan in backward.launches)


@pytest.mark.parametrize(
    ("batch", "lengths", "heads"),
    [
        (1, (1, 1), (1, 1)),
        (1, (3001, 77), (2, 2)),
        (3, (2101, 201), (8, 1)),
        (8300, (1, 1), (16, 16)),
        (8300, (4096, 4096), (16, 16)),
        (1, (2**30, 128), (32, 1)),
    ],
    ids=str,
)
def test_workspace_parts_are_aligned_and_apart_and_linear(batch, lengths, heads):
    _, plan = plans(batch=batch, lengths=lengths, heads=heads, dims=(184, 120), has_key_range=True)
    parts = [part for owner in (plan, plan.passes, *plan.launches) for part in owner.parts.values()]
    for (start, size), (next_start, _) in pairwise([*sorted(parts), (plan.workspace_bytes, 0)]):
        assert start % 128 == 0 and start + size <= next_start
    term_bytes = 3 * 4 * batch * heads[0] * lengths[0]
    assert plan.parts["terms"][1] >= term_bytes
    if plan.splits > 1:
        assert plan.parts["dv_partials"][1] == 4 * plan.splits * batch * heads[1] * lengths[1] * 120
    assert plan.workspace_bytes <= 16 * term_bytes + 128 * MIB


def test_workspace_offsets_pass_32_bits():
    _, plan = plans(batch=1, lengths=(2**30, 128), heads=(32, 1))
    assert 2**32 < plan.parts["dk_partials"][0] < plan.parts["dv_partials"][0]


@pytest.mark.parametrize("dim", [64, 128])
def test_dq_is_summed_across_ctas_only_for_long_rows_that_need_not_repeat(dim):
    def launches(**changes):
        _, backward = plans(**{"lengths": (8192, 8192), "heads": (32, 32), "dims": (dim, dim)} | changes)
        assert ("dq_sums" in backward.parts) == (len(backward.launches) == 1)
        return len(backward.launches)

    assert launches() == launches(sequences=2) == 1
    assert launches(deterministic=True) == launches(window=(100, 0)) == launches(sequences=30) == 2


@pytest.mark.parametrize(
    "features", [{"has_key_range": True}, {"mask_axes": (True, False, False, True)}], ids=str
)
def test_the_tables_of_a_key_range_and_of_a_mask_by_key_are_linear(features):
    forward, backward = plans(batch=2, lengths=(2**20, 2**20), **features)
    for plan in (forward, *backward.launches):
        assert 0 < sum(size for _, size in plan.parts.values()) <= 2**20


@pytest.mark.parametrize(
    "lengths", [[1] * 500, [129] * 77, [0] * 900 + [5000], [1, 127, 128, 129, 10_000]], ids=len
)
def test_packed_sequences_have_slots_for_all_their_blocks(lengths):
    """The first and the last length stand for the rows that are in no sequence."""
    forward, backward = plans(lengths=(sum(lengths),) * 2, sequences=len(lengths) - 2)
    for plan in (forward, backward.passes, *backward.launches):
        assert plan.slots >= sum(-(-length // plan.tile_rows) for length in lengths)
        runs = [item[0] for item in plan.order]
        assert runs == sorted(runs), "the first unused run of slots must end the work"


FULL_BUILD = BuildInfo((90,), tuple(KERNEL_DIMS), ("fp16", "bf16"), "13.0", "4.2.0", None)
SIZE = Sizes(batch=4, heads=16, kv_heads=4, q_len=4096, k_len=2048, head_dim=129, v_dim=100)
CAUSAL = Options(scale=0.1, window_right=0)


def test_explain_reports_the_plan():
    explanation = explain_on(H100, FULL_BUILD, torch.float16, SIZE, CAUSAL)
    assert explanation.kernel == "hdim192_128_fp16_sm90" and explanation.reason is None
    out, dq, dk = explanation.forward, *explanation.backward[:2]
    for launch in (out, dq):
        assert launch.work_items == 4 * 16 * -(-4096 // launch.tile_queries)
    assert dk.work_items % (4 * 4 * -(-2048 // dk.tile_keys)) == 0
    assert f"out: tiles of {out.tile_queries} queries x {out.tile_keys} keys" in str(explanation)


def test_explain_reports_shared_tiles_splits_and_decoding():
    def explained(q_len, options=CAUSAL):
        size = SIZE._replace(batch=1, q_len=q_len, k_len=32768)
        return explain_on(H100, FULL_BUILD, torch.float16, size, options)

    out = explained(20).forward
    assert out.heads == 4 and out.splits > 1 and out.work_items == 4 * out.splits
    assert f"queries of 4 heads x {out.tile_keys} keys, {out.work_items} work items in " in str(out)
    assert explained(20).decode is None and "without gradients, decode" in str(explained(1))
    dropping = explained(1, CAUSAL._replace(dropout_p=0.1))
    assert dropping.forward.heads == 1 and dropping.decode is None


@pytest.mark.parametrize(("gpu", "arch", "family"), [(B200, 100, "sm80"), (RTX_5090, 120, "sm86")])
def test_explain_finds_the_kernels_of_a_build_for_blackwell(gpu, arch, family):
    built = BuildInfo((arch,), tuple(KERNEL_DIMS), ("bf16",), "13.0", "4.2.0", None)
    assert explain_on(gpu, built, torch.bfloat16, SIZE, CAUSAL).kernel.endswith(family)


def test_explain_names_the_tier():
    for options, tier in [
        (CAUSAL, "plain"),
        (CAUSAL._replace(mask=torch.ones(4, 1, 1, 2048) > 0), "plain"),
        (CAUSAL._replace(softcap=30.0), "general"),
    ]:
        assert f"{tier} tier" in str(explain_on(H100, FULL_BUILD, torch.float16, SIZE, options))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"gpu": RTX_4090}, "FLASH_EXT_ARCHS=80 pip install"),
        ({"gpu": B200}, "FLASH_EXT_ARCHS=100 pip install"),
        ({"built": BuildInfo((75, 80), tuple(KERNEL_DIMS), ("bf16",), "13.0", "4.2.0", None)}, "ARCHS=90"),
        ({"built": BuildInfo((90,), ((64, 64),), ("bf16",), "13.0", "4.2.0", None)}, "pip install"),
        ({"size": SIZE._replace(k_len=0)}, "a size is 0"),
    ],
    ids=["gpu", "blackwell", "no-fallback", "build", "empty"],
)
def test_explain_says_why_there_is_no_kernel(changes, reason):
    arguments = {"gpu": H100, "built": FULL_BUILD, "dtype": torch.bfloat16, "size": SIZE, "options": CAUSAL}
    explanation = explain_on(**(arguments | changes))
    assert explanation.kernel is None and reason in explanation.reason and reason in str(explanation)


@pytest.mark.parametrize(
    ("gpu", "length", "dim", "options", "precision"),
    [
        (H100, 32760, 128, {}, "8bit"),
        (
            H100,
            65536,
            128,
            {"block_mask": torch.ones(1, 1, 512, 512, dtype=torch.bool), "block_size": 128},
            "8bit",
        ),
        (
            H100,
            32768,
            128,
            {"block_mask": torch.ones(1, 1, 512, 512, dtype=torch.bool), "block_size": 64},
            "16bit",
        ),
        (H100, 32760, 128, {"softcap": 30.0}, "16bit"),
        (H100, 1024, 128, {}, "16bit"),
        (H100, 32760, 64, {}, "16bit"),
        (H100, 32760, 256, {}, "16bit"),
        (A100, 32760, 128, {}, "16bit"),
    ],
)
def test_eight_bits_run_only_where_they_pay(gpu, length, dim, options, precision):
    size, options = Sizes(1, 12, 12, length, length, dim, dim), Options(eight_bits=1, **options)
    explained = explain_on(gpu, replace(FULL_BUILD, archs=(80, 90)), torch.bfloat16, size, options)
    assert explained.precision == precision and precision in str(explained)
    assert bool(explained.backward) == (precision == "16bit")


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("block_size", [64, 128])
def test_tiles_line_up_with_a_mask_of_blocks(dim, block_size):
    options = Options(block_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool), block_size=block_size)
    explained = explain_on(
        H100, FULL_BUILD, torch.bfloat16, Sizes(1, 12, 12, 32768, 32768, dim, dim), options
    )
    for launch in (explained.forward, *explained.backward):
        assert block_size % launch.tile_queries == block_size % launch.tile_keys == 0
