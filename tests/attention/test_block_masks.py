"""Masks of blocks, as bool tensors and as FlexAttention's BlockMask."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import flash_ext
from flash_ext.attention import flex_masks

from . import formula
from .harness import assert_same, check, each_kernel, make_dout, make_qkv, run
from .option_sets import OPTIONS, Shape, check_options

each_size = pytest.mark.parametrize("size", [64, 128])


def random_blocks(q, k, size, axes="bhqk", share=0.4):
    full = q.shape[0], q.shape[2], -(-q.shape[1] // size), -(-k.shape[1] // size)
    return (torch.rand([n if axis in axes else 1 for axis, n in zip("bhqk", full, strict=True)]) < share).to(
        q.device
    )


def check_against_dense(q, k, v, dense, block_mask, backward=True, **options):
    def written_out(q, k, v, block_mask, **options):
        return formula.attention(q, k, v, mask=dense, **options)

    return check(q, k, v, backward, written_out=written_out, block_mask=block_mask, **options)


@each_kernel
@each_size
def test_every_kernel(cuda, dims, size):
    q, k, v = make_qkv(cuda, lengths=(900, 1100), heads=(70, 70), dims=dims, batch=1)
    check(q, k, v, True, through_lse=True, block_mask=random_blocks(q, k, size), block_size=size)


@each_size
@pytest.mark.parametrize("dims", [(32, 32), (64, 64), (128, 128)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_sparse_rows(cuda, half_dtype, dims, size, deterministic):
    q, k, v = make_qkv(cuda, half_dtype, lengths=(4500, 4500), heads=(4, 4), dims=dims, batch=1)
    keep = random_blocks(q, k, size, share=0.1)
    check(q, k, v, True, causal=True, block_mask=keep, block_size=size, deterministic=deterministic)


@pytest.mark.parametrize("axes", ["bhqk", "qk", "hk", "bq", "h"])
@pytest.mark.parametrize("lengths", [(300, 260), (1, 500), (40, 50)], ids=str)
def test_broadcast_axes_and_grouped_heads(device, axes, lengths):
    q, k, v = make_qkv(device, lengths=lengths, heads=(4, 2))
    check(q, k, v, True, block_mask=random_blocks(q, k, 64, axes, 0.6), block_size=64)


@each_size
@pytest.mark.parametrize("other", [name for name in OPTIONS if name != "packed"])
def test_with_each_other_option(device, other, size):
    large = device == "cuda"
    shape = Shape(
        2,
        (700, 900) if large else (200, 260),
        (36, 18) if large else (2, 1),
        (128, 128) if large else (16, 16),
    )
    for seed in range(3 if large else 1):
        check_options(device, (other, f"blocks of {size}"), shape, seed)


def test_any_strides_and_fewer_dimensions(device):
    q, k, v = make_qkv(device, lengths=(260, 260))
    keep = random_blocks(q, k, 128, "qk", 0.6)
    strided = keep[0, 0].mT.contiguous().mT
    assert_same(run(q, k, v, block_mask=strided), run(q, k, v, block_mask=keep))


def documents(device, lengths):
    ids = (torch.arange(max(lengths), device=device) // 170).contiguous()
    return lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)


def by_head_and_batch(device, lengths):
    return lambda b, h, i, j: (i - j).abs() < 40 + 70 * h + 33 * b


@pytest.mark.parametrize("make_mod", [documents, by_head_and_batch])
@pytest.mark.parametrize("block_size", [128, 64, (256, 128), (32, 96)], ids=str)
def test_flex_masks_with_partial_blocks(device, make_mod, block_size):
    lengths, heads = (300, 400), 40 if device == "cuda" else 2
    q, k, v = make_qkv(device, lengths=lengths, heads=(heads, heads // 2), dims=(128, 128))
    mod, axes = make_mod(device, lengths), (None, None) if make_mod is documents else (2, heads)
    mask = create_block_mask(mod, *axes, *lengths, device, block_size)
    check_against_dense(q, k, v, create_mask(mod, 2, heads, *lengths, device), mask)


@each_size
@pytest.mark.parametrize("dim", [32, 64, 96])
@pytest.mark.parametrize("other", ["causal", "bias", "softcap", "dropout"])
@pytest.mark.parametrize("lengths", [(700, 900), (40, 6000)], ids=["whole keys", "split keys"])
def test_options_and_few_queries_at_small_dims(cuda, lengths, other, dim, size):
    heads = (36, 18) if lengths[0] > 100 else (8, 2)
    for seed in range(2):
        check_options(cuda, (other, f"blocks of {size}"), Shape(2, lengths, heads, (dim, dim)), seed)


@each_kernel
def test_partial_blocks_on_every_kernel(cuda, dims):
    q, k, v = make_qkv(cuda, lengths=(700, 700), heads=(12, 12), dims=dims)
    mod = by_head_and_batch(cuda, None)
    check_against_dense(
        q, k, v, create_mask(mod, 2, 12, 700, 700, cuda), create_block_mask(mod, 2, 12, 700, 700, cuda)
    )


def test_mask_mod_gets_the_real_head_under_broadcast_lists(device):
    q, k, v = make_qkv(device, lengths=(128, 128))
    mask = create_block_mask(mod := by_head_and_batch(device, None), None, None, 128, 128, device)
    check_against_dense(q, k, v, create_mask(mod, 2, 2, 128, 128, device), mask, backward=False)


@pytest.mark.parametrize("size", [64, 32])
def test_flex_masks_made_from_lists(device, size):
    q, k, v = make_qkv(device, lengths=(250, 250))
    keep = random_blocks(q, k, size)
    counts, indices = keep.sum(3).int(), keep.int().argsort(dim=3, descending=True).int()
    dense = keep.repeat_interleave(size, 2).repeat_interleave(size, 3)[:, :, :250, :250]
    for lists in ((counts, indices), (torch.zeros_like(counts), indices, counts, indices)):
        check_against_dense(q, k, v, dense, BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=size), backward=False)


@pytest.mark.parametrize("inference", [False, True])
def test_a_flex_mask_is_converted_again_only_when_it_may_have_changed(device, monkeypatch, inference):
    conversions, convert = [], flex_masks._convert
    monkeypatch.setattr(flex_masks, "_convert", lambda *args: conversions.append(1) or convert(*args))
    q, k, v = make_qkv(device, lengths=(100, 100))
    with torch.inference_mode(inference):
        reach, extra = torch.tensor(10, device=device), [0]
        mask = create_block_mask(lambda b, h, i, j: (i - j).abs() <= reach + extra[0], 1, 1, 100, 100, device)

        def assert_window(side, count):
            out = flash_ext.attn_fwd(q, k, v, block_mask=mask)
            torch.testing.assert_close(
                out, flash_ext.attn_fwd(q, k, v, window=(side, side)), atol=1e-2, rtol=1e-2
            )
            assert inference or len(conversions) == count

        assert_window(10, 1)
        assert_window(10, 1)
        reach.fill_(20)
        assert_window(20, 2)
        extra[0] = 5
        assert_window(25, 3)
        mask.kv_num_blocks.zero_()
        assert not flash_ext.attn_fwd(q, k, v, block_mask=mask).any()


@pytest.mark.parametrize("kind", ["tensor", "flex"])
def test_compiled(device, kind):
    q, k, v = make_qkv(device, lengths=(300, 300))
    mask = (
        random_blocks(q, k, 128)
        if kind == "tensor"
        else create_block_mask(documents(device, (300,)), 1, 1, 300, 300, device)
    )

    def attend(q, k, v, **options):
        return flash_ext.attn_fwd(q, k, v, return_lse=True, deterministic=True, **options)

    compiled, dout = torch.compile(attend, fullgraph=True, backend="aot_eager"), make_dout(q, v)
    assert_same(*(run(q, k, v, dout, function=each, block_mask=mask) for each in (compiled, attend)))


@pytest.mark.parametrize("kind", ["tensor", "flex"])
def test_a_cuda_graph_follows_a_mask_that_changes(cuda, kind):
    q, k, v = make_qkv(cuda, lengths=(600, 600))
    reach = torch.tensor(50, device=cuda)

    def make_mask():
        near = lambda b, h, i, j: (i - j).abs() < reach  # noqa: E731
        return random_blocks(q, k, 128) if kind == "tensor" else create_block_mask(near, 1, 1, 600, 600, cuda)

    mask, graph = make_mask(), torch.cuda.CUDAGraph()
    flash_ext.attn_fwd(q, k, v, block_mask=mask)
    with torch.cuda.graph(graph):
        out = flash_ext.attn_fwd(q, k, v, block_mask=mask)
    reach.fill_(300)
    other = make_mask()
    for name in (
        ("data",)
        if kind == "tensor"
        else ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    ):
        getattr(mask, name).copy_(getattr(other, name))
    graph.replay()
    assert torch.equal(out, flash_ext.attn_fwd(q, k, v, block_mask=other))


@each_size
def test_memory_is_far_below_a_dense_masks(cuda, size):
    q, k, v = make_qkv(cuda, batch=1, lengths=(65536, 65536), heads=(2, 2))
    keep = random_blocks(q, k, size, share=0.01)
    assert flash_ext.explain(q, k, v, block_mask=keep, block_size=size).backward_workspace_bytes < 1 << 27


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "block_mask must be a tensor of torch.bool", {"block_mask": torch.ones(2, 2)}),
        (TypeError, "a bool tensor or FlexAttention's BlockMask", {"block_mask": [[True]]}),
        (
            ValueError,
            r"broadcastable to .* \(2, 2, 2, 2\)",
            {"block_mask": torch.ones(4, 4, dtype=torch.bool)},
        ),
        (ValueError, "block_size must be 64 or 128", {"block_mask": torch.tensor(True), "block_size": 32}),
        (TypeError, "block_size must be 64 or 128", {"block_mask": torch.tensor(True), "block_size": 64.0}),
    ],
)
def test_wrong_arguments(error, message, options):
    with pytest.raises(error, match=message):
        flash_ext.attn_fwd(*make_qkv("cpu"), **options)


@pytest.mark.parametrize("sizes", [(1, 1, 100, 200), (1, 1, 200, 300), (1, 3, 200, 200)], ids=str)
def test_a_flex_mask_for_another_shape(sizes):
    mask = create_block_mask(lambda b, h, i, j: j <= i, *sizes, "cpu")
    with pytest.raises(ValueError, match="block_mask must be made for"):
        flash_ext.attn_fwd(*make_qkv("cpu"), block_mask=mask)
