"""attn_varlen. The harness sees packed tensors as a batch of one."""

import functools
import math

import pytest
import torch
from support.accuracy import assert_repeats
from support.memory import far_apart, skip_without_gpu_memory
from torch.autograd import forward_ad

from flash_ext import attn_varlen
from flash_ext._ops.library import ops
from flash_ext.reference.attention import Options

from . import formula, harness
from .harness import assert_meet_rule, assert_same, expectations, make_dlse, randn, run
from .option_sets import packed

# Lengths 37, 0, 70, 37, 1 and 5 against 50, 9, 20, 50, 131 and 0, with rows to spare at both ends.
Q_OFFSETS, K_OFFSETS = [2, 39, 39, 109, 146, 147, 152], [0, 50, 59, 79, 129, 260, 260]
LENGTHS = (155, 264)


check = functools.partial(harness.check, function=packed, written_out=formula.packed_attention)


def make_tensors(device, backward=False, lengths=LENGTHS, heads=(4, 2), **shape):
    return harness.make_tensors(device, backward, batch=1, lengths=lengths, heads=heads, **shape)


def offsets(device, of_q=Q_OFFSETS, of_k=K_OFFSETS):
    given = {"cu_seqlens_q": of_q, "cu_seqlens_k": of_k}
    return {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in given.items() if x}


def every_option(device, tokens=LENGTHS[0], sequences=6):
    low = torch.arange(tokens, device=device) % 11
    return {
        "causal": True,
        "scale": 0.2,
        "window": (30, 4),
        "key_range": torch.stack([low, low * 9], dim=1).int(),
        "alibi_slopes": randn(sequences, 4, device=device).abs() / 8,
        "softcap": 5.0,
        "sink_logits": randn(4, device=device),
    }


# Results


@pytest.mark.parametrize("dims", [(64, 64), (192, 128), (20, 11)], ids=str)
def test_sequences_of_mixed_lengths(device, half_dtype, dims, causal, backward):
    qkv = make_tensors(device, dtype=half_dtype, dims=dims)
    check(*qkv, backward, through_lse=True, causal=causal, **offsets(device))


@pytest.mark.parametrize(
    "names", ["scale", "window", "key_range", "alibi_slopes", "softcap", "sink_logits", "all"]
)
def test_options_apply_within_each_sequence(device, names):
    options = {name: x for name, x in every_option(device).items() if names in (name, "all")}
    check(*make_tensors(device), True, through_lse=True, **offsets(device), **options)


def test_queries_without_any_keys(device):
    q, k, v, dout = make_tensors(device, True, lengths=(1000, 0), heads=(8, 8))
    results = run(q, k, v, dout, function=packed, poison=True, **offsets(device, [0, 1000], [0, 0]))
    assert not results["out"].any() and not results["dq"].any()


def test_slopes_that_all_sequences_share(device):
    check(*make_tensors(device), True, alibi_slopes=randn(4, device=device).abs() / 8, **offsets(device))


def test_dropout_numbers_sequences_as_a_batch_does(device):
    """With softcap 15 and q scaled by 30. Sequence s has the pattern of attn_fwd's batch entry s."""
    q, k, v, dout = make_tensors(device, True)
    q = q * 30
    drop = {"dropout_p": 0.25, "dropout_seed": torch.tensor([7], device=device)}
    results = run(q, k, v, dout, function=packed, softcap=15.0, **drop, **offsets(device))

    blank = q.new_zeros(6, 131, 4, 8)
    one_hot = torch.eye(131, dtype=q.dtype, device=device)[None, :, None].expand(6, -1, 4, -1)
    factors = (harness.ours(blank, blank, one_hot, **drop)[0].transpose(1, 2) != 0) / 0.75
    for sequence in (0, 2, 3, 4):
        queries, keys = (slice(*x[sequence : sequence + 2]) for x in (Q_OFFSETS, K_OFFSETS))
        rows = {"out": queries, "dq": queries, "dk": keys, "dv": keys}
        own = factors[sequence, :, : queries.stop - queries.start, : keys.stop - keys.start]
        inputs = (q[:, queries], k[:, keys], v[:, keys], dout[:, queries])
        expected = expectations(*inputs, softcap=15.0, dropout_factors=own)
        assert_meet_rule({name: results[name][:, part] for name, part in rows.items()}, *expected)


def test_the_default_seed_comes_from_torchs_generator(device):
    draw = functools.partial(packed, *make_tensors(device), dropout_p=0.5, **offsets(device))
    torch.manual_seed(1)
    first, second = draw()[0], draw()[0]
    torch.manual_seed(1)
    assert torch.equal(draw()[0], first) and not torch.equal(first, second)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("key_factor", [1, 100], ids=["short", "long"])
def test_a_neighbour_full_of_poison_changes_nothing(device, poison, causal, key_factor):
    """The middle sequence keeps 37 keys. Long neighbours only change the kernel that backward takes."""
    first_key = 37 * key_factor
    bounds = offsets(device, [0, 37, 74, 150], [0, first_key, first_key + 37, first_key + 76 * key_factor])
    own = dict.fromkeys(("q", "dout", "out", "dq"), 37) | dict.fromkeys(("k", "v", "dk", "dv"), first_key)

    def middle_sequence(filling):
        torch.manual_seed(0)
        tensors = make_tensors(device, True, lengths=(160, 160 * key_factor))
        for name, x in zip(("q", "k", "v", "dout"), tensors, strict=True):
            x[:, : own[name]] = x[:, own[name] + 37 :] = filling
        results = run(*tensors, function=packed, causal=causal, **bounds)
        lse = results.pop("lse")[..., 37:74]
        return {"lse": lse} | {name: x[:, own[name] : own[name] + 37] for name, x in results.items()}

    assert_same(middle_sequence(poison), middle_sequence(0.0))


def test_gradients_repeat_bitwise(device):
    tensors = make_tensors(device, True, dims=(256, 256))
    again = functools.partial(
        run, *tensors, function=packed, window=(20, 0), deterministic=True, **offsets(device)
    )
    assert_repeats(200 if device == "cuda" else 2, again)


# Sizes


def test_sequences_with_keys_and_no_queries(device, causal):
    qkv = make_tensors(device, lengths=(2048, 8192), heads=(1, 1))
    given = offsets(device, [0, 0, 1208, 2048, 2048], [0, 2538, 4280, 5120, 8192])
    results = check(*qkv, True, causal=causal, **given)
    assert not any(
        results[name][:, keys].any() for name in ("dk", "dv") for keys in (slice(2538), slice(5120, None))
    )


def test_rows_after_the_last_offset_are_zero(device, causal):
    qkv = make_tensors(device, lengths=(946, 946), heads=(2, 1))
    results = check(*qkv, True, causal=causal, **offsets(device, [0, 144, 432, 944], None))
    assert not any(results[name][:, 944:].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize(
    ("lengths", "of_q", "of_k"),
    [((0, 0), [0], [0]), ((5, 7), [0], [0]), ((0, 7), [0, 0], [0, 7]), ((5, 0), [0, 2, 5], [0, 0, 0])],
    ids=["no tokens", "no sequences", "no queries", "no keys"],
)
def test_nothing_attends(device, lengths, of_q, of_k):
    tensors = make_tensors(device, True, lengths)
    results = run(*tensors, function=packed, poison=True, **offsets(device, of_q, of_k))
    assert results["out"].shape == tensors[0].shape and (results.pop("lse") == -math.inf).all()
    assert not any(x.any() for x in results.values())


def test_tensors_at_the_start_of_their_allocations(cuda):
    """Nothing may be mapped before them. The last sequence is short enough for tiles that are all padding."""
    tensors = make_tensors(cuda, True, lengths=(300, 300), dims=(128, 128))
    attend = functools.partial(run, function=packed, **offsets(cuda, [0, 0, 290, 299], None))
    torch.cuda.empty_cache()
    buffers = [x.new_empty(40 << 20) for x in tensors]  # large enough to get a mapping each
    stride = 1 << 17
    spread = [
        b.as_strided(x.shape, (0, stride, 128, 1)).copy_(x) for b, x in zip(buffers, tensors, strict=True)
    ]
    assert_same(attend(*spread, deterministic=True), attend(*tensors, deterministic=True))


def test_70000_sequences(device):
    count = 70_000
    tensors = make_tensors(device, True, lengths=(2 * count, 2 * count), heads=(1, 1), dims=(8, 8))
    results = run(
        *tensors, function=packed, causal=True, cu_seqlens_q=torch.arange(count + 1, device=device) * 2
    )
    as_batch = {
        name: x.view(count, 1, 2) if name == "lse" else x.view(count, 2, 1, 8) for name, x in results.items()
    }
    assert_meet_rule(as_batch, *expectations(*(x.view(count, 2, 1, 8) for x in tensors), causal=True))


@pytest.mark.parametrize("kv_heads", [65536, 16384])
def test_65536_heads(device, kv_heads):
    skip_without_gpu_memory(6, device)
    qkv = make_tensors(device, lengths=(3, 5), heads=(65536, kv_heads), dims=(8, 8))
    check(*qkv, True, causal=True, **offsets(device, [0, 1, 3], [0, 2, 5]))


@pytest.mark.parametrize("dim", [1, 2], ids=["token", "head"])
def test_an_index_times_a_stride_past_31_bits(device, dim):
    skip_without_gpu_memory(6, device)
    tensors = make_tensors(device, True, lengths=(40, 40), heads=(3, 3))
    attend = functools.partial(run, function=packed, deterministic=True, **offsets(device, [0, 9, 40], None))
    assert_same(attend(*far_apart(tensors, dim)), attend(*tensors))


@pytest.mark.slow
def test_tensors_past_31_bits(cuda):
    skip_without_gpu_memory(28)
    harness.skip_unless_built(cuda, torch.bfloat16, (128, 128))
    x = torch.randn(8300, 128, 16, 128, device=cuda, dtype=torch.bfloat16)
    options, ends = {"causal": True, "scale": 0.02}, [0, 4150, 8298, 8299]
    results = {name: y[ends] for name, y in run(x, x, x, x, function=harness.as_packed, **options).items()}
    assert_meet_rule(results, *expectations(*[x[ends]] * 4, **options))


@pytest.mark.parametrize(("tokens", "heads"), [(2**30 - 8, 1), (2**20, 2**14)], ids=["tokens", "heads"])
def test_sizes_that_the_kernels_cannot_count_are_refused(cuda, tokens, heads):
    x = torch.zeros(8, dtype=torch.float16, device=cuda).expand(tokens, heads, 8)
    with pytest.raises(ValueError, match=r"tokens \+ 16 \* \(sequences \+ 33\) must be at most 2\^30"):
        attn_varlen(x, x, x, torch.tensor([0, tokens]))


# Arguments as people pass them


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.long, torch.Tensor.cpu, lambda x: x.repeat_interleave(2)[::2]],
    ids=["int64", "host", "strided"],
)
def test_offsets_are_converted(device, convert):
    tensors, usual = make_tensors(device, True), offsets(device)
    converted = {name: convert(x) for name, x in usual.items()}
    assert_same(run(*tensors, function=packed, **converted), run(*tensors, function=packed, **usual))


def test_slices_of_one_projection_and_the_gradient_of_a_sum(device):
    *qkv, dout = make_tensors(device, True, lengths=(155, 155), heads=(2, 2))
    attend = functools.partial(run, function=packed, **offsets(device, Q_OFFSETS, None))
    ones = dout.new_ones(()).expand(dout.shape)
    assert_same(attend(*torch.stack(qkv, dim=2).unbind(2), ones), attend(*qkv, ones.contiguous()))


def test_checking_mode_holds_a_key_range_to_its_own_sequence(device, monkeypatch):
    monkeypatch.setenv("FLASH_EXT_CHECK", "1")
    ranges = torch.zeros(LENGTHS[0], 2, dtype=torch.int64, device=device)
    ranges[:40, 1] = 50  # Right for the rows before 39, which are in the first sequence or in none.
    with pytest.raises(ValueError, match=r"key_range\[39\] must have 0 <= lo <= hi <= 20, got \[0, 50\]"):
        packed(*make_tensors(device), key_range=ranges, **offsets(device))


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


WRONG = [
    ({"q": None}, TypeError, "q must be a tensor of .*, got None"),
    ({"q": halves(1, 5, 4, 16)}, ValueError, r"q must be \(tokens, heads, dim\), got .*\(1, 5, 4, 16\)"),
    ({"q": halves(5, 3, 16)}, ValueError, "q's heads must be a multiple of k's, got 3 and 2$"),
    ({"k": halves(7, 2, 8)}, ValueError, "k must be .* with q's dim 16"),
    ({"k": halves(7, 2, 16).bfloat16()}, TypeError, r"k must be torch.float16 like q, got .*\(7, 2, 16\)"),
    ({"v": halves(6, 2, 8)}, ValueError, r"v must be shaped like k .*\(7, 2\)"),
    ({"v": halves(7, 2, 513)}, ValueError, "v's head dim must be 1 to 512, got 513"),
    ({"cu_seqlens_q": [0, 2, 5]}, TypeError, r"cu_seqlens_q must be a tensor of torch.int32 .*\[0, 2, 5\]"),
    ({"cu_seqlens_q": torch.zeros(3)}, TypeError, "cu_seqlens_q must be .*, got a torch.float32"),
    ({"cu_seqlens_q": ints(1, 3)}, ValueError, r"cu_seqlens_q must be \(sequences \+ 1,\)"),
    ({"cu_seqlens_q": ints(0)}, ValueError, r"cu_seqlens_q must be \(sequences \+ 1,\)"),
    ({"cu_seqlens_k": ints(3).to("meta")}, ValueError, "cu_seqlens_k must be on the CPU or .*, got meta"),
    ({"cu_seqlens_k": ints(4)}, ValueError, r"cu_seqlens_k must be shaped like cu_seqlens_q, \(3,\)"),
    ({"cu_seqlens_k": None}, ValueError, r"cu_seqlens_k must be given when .*\(5 and 7\)"),
    ({"key_range": ints(1, 5, 2)}, ValueError, r"key_range must be \(tokens, 2\) = \(5, 2\)"),
    ({"alibi_slopes": torch.zeros(1, 4)}, ValueError, r"alibi_slopes must be .*\(2, 4\)"),
    ({"window": 3}, TypeError, "window must be"),
]


def call(place, **changes):
    arguments = {"q": halves(5, 4, 16), "k": halves(7, 2, 16), "v": halves(7, 2, 8)}
    arguments |= {"cu_seqlens_q": ints(3), "cu_seqlens_k": ints(3)} | changes
    return attn_varlen(
        **{name: place(x) if torch.is_tensor(x) and x.is_cpu else x for name, x in arguments.items()}
    )


@pytest.mark.parametrize(("changes", "error", "message"), WRONG, ids=[",".join(row[0]) for row in WRONG])
def test_a_wrong_argument(device, changes, error, message):
    with pytest.raises(error, match=message):
        call(lambda x: x.to(device), **changes)


# With the rest of PyTorch


def test_forward_mode_is_refused():
    q, k, v = make_tensors("cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        packed(forward_ad.make_dual(q, q), k, v, **offsets("cpu"))


def test_autocast(device):
    tensors = make_tensors(device)
    with torch.autocast(device, dtype=tensors[0].dtype):
        results = run(*(x.float() for x in tensors), function=packed, **offsets(device))
    assert_same(results, run(*tensors, function=packed, **offsets(device)))


def test_compile_makes_one_graph_for_all_lengths_and_counts(device):
    compiled = torch.compile(packed, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, of_q, of_k, stance in [
        (LENGTHS, Q_OFFSETS, K_OFFSETS, "default"),
        ((90, 70), [0, 10, 15, 90], [0, 30, 31, 70], "fail_on_recompile"),
    ]:
        tensors = make_tensors(device, True, lengths)
        tensors += [make_dlse(tensors[0])]
        options = offsets(device, of_q, of_k) | every_option(device, lengths[0], len(of_q) - 1)
        options |= {"dropout_p": 0.2, "dropout_seed": torch.tensor([5], device=device)}
        with torch.compiler.set_stance(stance):
            results = run(*tensors, function=compiled, **options)
        assert_same(results, run(*tensors, function=packed, **options))


class Attention(torch.nn.Module):
    def forward(self, q, k, v, cu_seqlens_q):
        return packed(q, k, v, cu_seqlens_q=cu_seqlens_q, causal=True)


def test_an_exported_graph_takes_other_sequences_and_trains(device):
    tokens, count = torch.export.Dim("tokens"), torch.export.Dim("count", min=2)
    example = (*make_tensors(device, lengths=(30, 30)), torch.tensor([0, 9, 30], device=device))
    exported = torch.export.export(
        Attention(), example, dynamic_shapes=[{1: tokens}] * 3 + [{0: count}]
    ).module()
    tensors, given = make_tensors(device, True, (155, 155)), torch.tensor(Q_OFFSETS, device=device)
    results = run(*tensors, function=lambda q, k, v: exported(q, k, v, given))
    assert_same(results, run(*tensors, function=Attention(), cu_seqlens_q=given))


def test_opcheck(device):
    qkv, given = make_tensors(device, dims=(16, 8)), offsets(device, [0, 37, 155], [0, 50, 264]).values()
    sinks, seed = randn(4, device=device), torch.tensor([5], device=device)
    options = Options(
        sink_logits=sinks,
        dropout_seed=seed,
        scale=0.1,
        window_left=20,
        window_right=0,
        softcap=5.0,
        dropout_p=0.2,
    )
    torch.library.opcheck(ops.attn_varlen_fwd.default, (*qkv, *given, *options))
    out, lse, *saved = ops.attn_varlen_fwd_train(*qkv, *given, *options, True, True)
    torch.library.opcheck(
        ops.attn_varlen_bwd.default, (out, lse, *qkv, out, *saved, *given, *options, True, False, False)
    )
    for leaf in (*qkv, options.sink_logits):
        leaf.requires_grad_()
    torch.library.opcheck(ops.attn_varlen_fwd_train.default, (*qkv, *given, *options, True, True))
