"""precision="8bit": close to exact attention, and on a GPU far closer to the reference's same roundings."""

import functools
import random

import pytest
import torch
from support.memory import poison_free_memory

import flash_ext
from flash_ext.attention.dense import validate
from flash_ext.reference import attention as reference
from flash_ext.reference import eight_bits

from . import formula
from .harness import assert_same, gpu_arch, make_qkv, ours, randn, run, skip_unless_built, usual_dtype
from .option_sets import Shape, draw_options, packed

MOST_ERROR = 0.025  # on normal inputs
MOST_ERROR_IF_UNEVEN = 0.038  # Outliers make some logits larger, and errors go with those.
MOST_FROM_REFERENCE = 0.005  # which leaves room for two roundings of the output


@pytest.fixture
def forced(device, monkeypatch):
    """The device, on which even small calls then take 8 bits."""
    if device == "cuda" and gpu_arch() != 90:
        pytest.skip("only Hopper has kernels for 8 bits")
    skip_unless_built(device, usual_dtype(device), (128, 128))
    monkeypatch.setattr(eight_bits, "WHERE_FASTER", eight_bits.WHERE_POSSIBLE)
    return device


def worst_head(out, expected):
    """The relative error, in the L2 norm."""
    error, size = (
        torch.linalg.vector_norm(x, dim=(1, 3)) for x in (out.double() - expected, expected.double())
    )
    return (error / size.clamp_min(1e-30)).max().item()


def check(q, k, v, most=MOST_ERROR, function=ours, written_out=formula.attention, **options):
    poison_free_memory(q.device)
    out, lse = function(q, k, v, precision="8bit", **options)
    wide = {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in options.items()
    }
    exact, exact_lse = written_out(q.double(), k.double(), v.double(), **wide)
    assert worst_head(out, exact) < most
    torch.testing.assert_close(lse.double(), exact_lse, atol=4 * most, rtol=1e-3)
    assert not torch.equal(out, function(q, k, v, **options)[0])
    if q.is_cuda:
        on_cpu = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
        rounded, _ = function(q.cpu(), k.cpu(), v.cpu(), precision="8bit", **on_cpu)
        assert worst_head(out.cpu(), rounded) < MOST_FROM_REFERENCE
    return out


@pytest.mark.parametrize("dims", [(128, 128), (80, 120), (20, 20)], ids=str)
@pytest.mark.parametrize("lengths", [(300, 700), (450, 129), (1, 256)], ids=str)
def test_shapes(forced, half_dtype, dims, lengths):
    check(*make_qkv(forced, half_dtype, lengths=lengths, heads=(6, 2), dims=dims), causal=lengths[0] > 300)


@pytest.mark.parametrize("causal", [False, True])
def test_many_blocks_for_each_cta(forced, causal):
    heads = 24 if forced == "cuda" else 1
    check(*make_qkv(forced, lengths=(1100, 1100), heads=(heads, heads), dims=(128, 128)), causal=causal)


@pytest.mark.parametrize(
    "names",
    [
        "causal",
        "window",
        "key_range",
        "sinks",
        "blocks of 128",
        "blocks of 64",
        "packed",
        "packed,causal,key_range,sinks",
    ],
)
def test_options(forced, names):
    is_packed, shape = "packed" in names, Shape(3, (500, 600), (4, 2), (128, 128))
    for seed in range(4 if forced == "cuda" else 1):
        q, k, v = make_qkv(
            forced, batch=1 if is_packed else 3, lengths=shape.lengths, heads=shape.heads, dims=shape.dims
        )
        drawn = draw_options(random.Random(seed), names.split(","), shape, q.dtype)
        options = {name: x.to(forced) if torch.is_tensor(x) else x for name, x in drawn.items()}
        functions = (packed, formula.packed_attention) if is_packed else (ours, formula.attention)
        check(q, k, v, MOST_ERROR, *functions, **options)


def test_layout_and_strides_change_nothing(forced):
    q, k, v = make_qkv(forced, dims=(128, 128))
    out = flash_ext.attn_fwd(
        *(x.transpose(1, 2).contiguous() for x in (q, k, v)), layout="bhsd", precision="8bit"
    )
    assert torch.equal(out.transpose(1, 2), flash_ext.attn_fwd(q, k, v, precision="8bit"))


@pytest.mark.parametrize("operand", "qkv")
@pytest.mark.parametrize("flaw", ["offsets", "outlier channels", "an outlier token"])
def test_uneven_operands(forced, operand, flaw):
    tensors = dict(zip("qkv", make_qkv(forced, lengths=(200, 1000), dims=(128, 128)), strict=True))
    x = tensors[operand]
    if flaw == "offsets":  # Those of q make the logits themselves larger.
        x += randn(2, 1, 2, 128, device=forced, dtype=x.dtype) * (1 if operand == "q" else 30)
    elif flaw == "outlier channels":
        x[..., 5::40] *= 30
        if operand != "v":
            tensors["k" if operand == "q" else "q"][..., 5::40] /= 16
    else:
        x[:, 3] *= 4
    out = check(*tensors.values(), MOST_ERROR_IF_UNEVEN)
    if operand == "v" and flaw != "an outlier token":  # Large channels must not hide the others' errors.
        exact, _ = formula.attention(*(x.double() for x in tensors.values()))
        assert worst_head(out[..., 6:40], exact[..., 6:40]) < MOST_ERROR


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 6e4])
@pytest.mark.parametrize("hidden_by", ["mask", "key_range"])
def test_padding_may_hold_anything(forced, hidden_by, garbage):
    q, k, v = make_qkv(forced, lengths=(200, 900), heads=(4, 2), dims=(128, 128))
    lengths = torch.tensor([70, 555], device=forced)
    real = torch.arange(900, device=forced) < lengths[:, None]
    ranges = torch.stack([0 * lengths, lengths], 1)[:, None].expand(2, 200, 2)
    options = {"mask": real[:, None, None]} if hidden_by == "mask" else {"key_range": ranges}
    out = check(q, k + 5, v, **options)
    dirty = (x.masked_fill(~real[:, :, None, None], garbage) for x in (k + 5, v))
    assert torch.equal(flash_ext.attn_fwd(q, *dirty, precision="8bit", **options), out)


@pytest.mark.parametrize("operand", "qkv")
def test_a_visible_nan_shows(forced, operand):
    tensors = dict(zip("qkv", make_qkv(forced, dims=(128, 128)), strict=True))
    tensors[operand][0, 150, 1, 7] = torch.nan
    out = flash_ext.attn_fwd(**tensors, precision="8bit")
    assert out[0, 150, 1, 7].isnan() and out[1].isfinite().all() and out[0, :, 0].isfinite().all()


@pytest.mark.parametrize("size", [0.0, 1e-20, 300.0])
def test_any_size_of_scores_gives_a_mean_of_the_values(forced, size):
    q, k, v = make_qkv(forced, torch.bfloat16, dims=(128, 128))
    out = flash_ext.attn_fwd(q * size, k * size, v / 100 + 3, precision="8bit")
    torch.testing.assert_close(out, torch.full_like(out, 3), atol=0.07, rtol=0)


@pytest.mark.parametrize("rows", ["flat", "one key", "one key and a heavy tail"])
def test_rows_of_128k_keys(forced, rows):
    q, k, v = make_qkv(forced, batch=1, lengths=(8, 1 << 17), heads=(1, 1), dims=(128, 128))
    if rows == "flat":
        q, v = q / 100, v + 0.01
    else:  # The key's logit is 20, or level with the sum of all others.
        q = q[:, :1].expand_as(q)
        k[:, 777] = q[:, 0] * (20 if rows == "one key" else 12.3) * 128**0.5 / q[:, 0].float().square().sum()
    check(q, k, v)


@pytest.mark.parametrize(
    "options",
    [{"softcap": 30.0}, {"mask": torch.ones(200, 200, dtype=torch.bool).tril()}, {"dims": (192, 128)}],
    ids=["softcap", "dense mask", "wide heads"],
)
def test_what_has_no_kernel_runs_in_16_bits(forced, options):
    q, k, v = make_qkv(forced, dims=options.get("dims", (128, 128)))
    options = {
        name: x.to(forced) if torch.is_tensor(x) else x for name, x in options.items() if name != "dims"
    }
    assert_same(run(q, k, v, precision="8bit", **options), run(q, k, v, **options))


@pytest.mark.parametrize(
    ("length", "dim", "pays"), [(300, 128, False), (8192, 64, False), (16384, 128, True)]
)
def test_explain_says_what_runs(cuda, length, dim, pays):
    q, k, v = make_qkv(cuda, batch=1, lengths=(length, length), heads=(8, 8), dims=(dim, dim))
    pays &= gpu_arch() == 90
    assert flash_ext.explain(q, k, v, precision="8bit").precision == ("8bit" if pays else "16bit")
    out = flash_ext.attn_fwd(q, k, v, precision="8bit")
    assert torch.equal(out, flash_ext.attn_fwd(q, k, v)) != pays
    if pays:
        assert (
            worst_head(out, reference.forward(*validate(q, k, v, precision="8bit")[:4])[0])
            < MOST_FROM_REFERENCE
        )


def test_compiled_and_in_a_graph(forced):
    q, k, v = make_qkv(forced, dims=(128, 128))
    attend = functools.partial(flash_ext.attn_fwd, q, k, v, precision="8bit")
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(), attend())
    if forced == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = attend()
        k.mul_(2).add_(1)
        graph.replay()
        assert torch.equal(out, attend())


def test_gradients_and_wrong_names_are_refused():
    q, k, v = make_qkv("cpu")
    with pytest.raises(ValueError, match="precision must be '8bit'"):
        flash_ext.attn_fwd(q, k, v, precision="fp8")
    with pytest.raises(TypeError, match="precision must be '8bit'"):
        flash_ext.attn_fwd(q, k, v, precision=8)
    v.requires_grad_()
    with pytest.raises(ValueError, match="for inference only"):
        flash_ext.attn_fwd(q, k, v, precision="8bit")
    with pytest.raises(ValueError, match="for inference only"):
        flash_ext.attn_varlen(q[0], k[0], v[0], torch.tensor([0, 200]), precision="8bit")
    with torch.no_grad():
        assert flash_ext.attn_fwd(q, k, v, precision="8bit").shape == q.shape
