"""scaled_dot_product_attention gives what PyTorch's gives, or hands the call back and says so."""

import functools
import itertools
import math
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch

from flash_ext import attn_fwd
from flash_ext import scaled_dot_product_attention as twin
from flash_ext.attention import limits, sdpa

from . import formula
from .harness import assert_meet_rule, expectations, make_tensors, randn, run, skip_unless_built

HANDED_BACK = "flash_ext hands scaled_dot_product_attention back to PyTorch"

# Without this, a call that went back to PyTorch would pass any comparison with it.
pytestmark = pytest.mark.filterwarnings(f"error:{HANDED_BACK}")


@pytest.fixture(autouse=True)
def _no_warnings_yet(monkeypatch):
    monkeypatch.setattr("flash_ext._unserved.handing_back._warned", set())


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def assert_as_pytorch(*tensors, function=twin, **options):
    """Outputs and gradients, in fp64."""

    def results(attend):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        out = attend(*inputs, **options)
        dout = torch.arange(out.numel(), dtype=out.dtype).view(out.shape).sin()
        leaves = [x for x in inputs if x.requires_grad]
        return out, *torch.autograd.grad(out, leaves, dout, materialize_grads=True)

    with sdpa_kernel(SDPBackend.MATH):
        expected = results(pytorch)
    torch.testing.assert_close(results(function), expected)


# Results


@pytest.mark.parametrize(("lengths", "expected"), [((2, 5), [1, 1.5]), ((5, 2), [1, 1.5, 1.5, 1.5, 1.5])])
def test_causal_is_aligned_top_left(device, lengths, expected):
    skip_unless_built(device, torch.float16, (8, 8))
    q, k = (torch.zeros(1, 1, length, 8, dtype=torch.float16, device=device) for length in lengths)
    v = k + torch.arange(1, lengths[1] + 1, device=device)[:, None]
    assert twin(q, k, v, is_causal=True)[0, 0, :, 0].tolist() == expected


@pytest.mark.parametrize("lengths", [(200, 200), (70, 300), (300, 70), (1, 130)], ids=str)
@pytest.mark.parametrize("heads_first", [False, True], ids=["bshd", "bhsd"])
def test_half_types_meet_the_rule(device, lengths, heads_first, causal):
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2).contiguous() if heads_first else x.transpose(1, 2) for x in (q, k, v))
        return twin(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2), q.new_zeros(())

    tensors = make_tensors(device, True, lengths=lengths, heads=(4, 2))
    results = run(*tensors, function=attend)
    del results["lse"]
    visible = formula.visible_pairs(*lengths, device)
    assert_meet_rule(results, *expectations(*tensors, mask=visible.tril() if causal else visible))


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("lengths", [(70, 300), (300, 70)], ids=str)
def test_half_types_meet_the_rule_with_attn_mask(device, kind, lengths, causal):
    tensors = make_tensors(device, True, lengths=lengths, heads=(4, 2))
    noise = randn(2, 1, *lengths, device=device, dtype=tensors[0].dtype)
    options = {kind: noise > -1 if kind == "mask" else noise}

    def attend(q, k, v, mask=None, bias=None):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = twin(q, k, v, bias if mask is None else mask, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2), q.new_zeros(())

    results = run(*tensors, function=attend, **options)
    del results["lse"]
    if causal:
        options["mask"] = options.get("mask", formula.visible_pairs(*lengths, device)).tril()
    assert_meet_rule(results, *expectations(*tensors, **options))


LEADING = [
    ((), (), ()),
    ((3,), (3,), (3,)),
    ((2, 3), (2, 3), (2, 3)),
    ((2, 3), (2, 1), (2, 1)),
    ((2, 3), (1, 3), (2, 1)),
    ((1, 1), (2, 3), (3,)),
    ((2, 3), (), ()),
    ((), (), (2, 3)),
    ((4, 2, 3), (4, 2, 3), (4, 2, 3)),
    ((2, 4, 1, 3), (4, 2, 1), (2, 1, 1, 3)),
]


@pytest.mark.parametrize("leading", LEADING, ids=str)
@pytest.mark.parametrize("lengths", [(5, 7), (7, 5)], ids=str)
def test_leading_dimensions_broadcast(leading, lengths, causal):
    rows = ((lengths[0], 8), (lengths[1], 8), (lengths[1], 3))
    assert_as_pytorch(
        *doubles(*(a + b for a, b in zip(leading, rows, strict=True))), is_causal=causal, scale=0.3
    )


@pytest.mark.parametrize(
    "leading", [((6,), (2,), (2,)), ((2, 6), (1, 3), (2, 1)), ((4, 2, 6), (2, 2), (2, 2))], ids=str
)
def test_grouped_heads(leading):
    assert_as_pytorch(*doubles(*((*shape, 5, 8) for shape in leading)), enable_gqa=True)


@pytest.mark.parametrize("shapes", [[(0, 2, 5, 8)] * 3, [(2, 0, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8)]], ids=str)
def test_an_empty_batch(shapes):
    assert twin(*doubles(*shapes)).shape == shapes[0]


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)], ids=str)
def test_empty_sequences(lengths, causal):
    q, k = doubles(*((2, 3, length, 8) for length in lengths))
    assert torch.equal(twin(q, k, k, is_causal=causal), torch.zeros_like(q))


@pytest.mark.parametrize(
    "shape", [(7,), (5, 7), (3, 1, 7), (2, 1, 5, 1), (4, 1, 1, 1, 7), (4, 2, 3, 5, 7)], ids=str
)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masks(shape, kind):
    *qkv, bias = doubles((4, 2, 3, 5, 8), (4, 2, 3, 7, 8), (4, 2, 3, 7, 8), shape)
    visible = torch.rand(shape) > 0.4  # This leaves some rows empty.
    assert_as_pytorch(*qkv, visible if kind == "bool" else bias.masked_fill(~visible, -math.inf))


@pytest.mark.parametrize("lengths", [(5, 7), (7, 5)], ids=str)
def test_a_mask_and_causal_intersect(lengths):
    q, k, v = doubles((2, 3, lengths[0], 8), *[(2, 3, lengths[1], 8)] * 2)
    mask = torch.rand(2, 1, *lengths) > 0.3
    torch.testing.assert_close(twin(q, k, v, mask, is_causal=True), pytorch(q, k, v, mask.tril()))


def test_dropout_is_that_of_attn_fwd(device):
    qkv = [x.transpose(1, 2) for x in make_tensors(device, False)]
    torch.manual_seed(1)
    expected = attn_fwd(*qkv, dropout_p=0.5, layout="bhsd")
    torch.manual_seed(1)
    assert torch.equal(twin(*qkv, None, 0.5), expected)


def test_numbers_as_pytorch_takes_them():
    assert_as_pytorch(*doubles(*[(2, 3, 5, 8)] * 3), dropout_p=False, scale=torch.tensor(0.25))


def test_autocast_casts_the_mask_too():
    q, mask = torch.randn(2, 3, 5, 8), torch.randn(5, 5) * 50
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = twin(q, q.half(), q, mask)
    assert torch.equal(out, twin(q.bfloat16(), q.half().bfloat16(), q.bfloat16(), mask.bfloat16()))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_output_has_the_memory_order_of_the_query(device, order):
    skip_unless_built(device, torch.float16, (64, 64))
    dense = randn(2, 3, 5, 64, device=device, dtype=torch.float16)
    q = torch.empty_permuted(dense.shape, (*order, 3), dtype=dense.dtype, device=device).copy_(dense)
    out = twin(q, dense, dense)
    assert out.stride() == q.stride() == pytorch(q.cpu(), q.cpu(), q.cpu()).stride()
    assert torch.equal(out, twin(dense, dense, dense))


@pytest.mark.parametrize("lengths", [[(5, 5), (9, 9)], [(5, 7), (9, 20)]], ids=["self", "cross"])
def test_compile_makes_one_graph_for_all_lengths(lengths):
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, (q_len, k_len), stance in zip((3, 6), lengths, ("default", "fail_on_recompile"), strict=True):
        qkv = doubles((batch, q_len, 4, 8), *[(batch, k_len, 2, 8)] * 2)
        with torch.compiler.set_stance(stance):
            assert_as_pytorch(
                *(x.transpose(1, 2) for x in qkv), function=compiled, is_causal=True, enable_gqa=True
            )


def test_compile_with_batch_dimensions_and_a_mask():
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_as_pytorch(*doubles((4, 2, 3, 5, 8), (2, 1, 7, 8), (7, 6), (4, 1, 1, 5, 7)), function=compiled)


def test_export_records_our_op():
    class Attention(torch.nn.Module):
        def forward(self, q):
            return twin(q, q, q, is_causal=True)

    (q,) = doubles((2, 3, 5, 8))
    exported = torch.export.export(Attention(), (q,), dynamic_shapes=[{2: torch.export.Dim("length")}])
    assert "flash_ext.attn_fwd" in str(exported.graph)
    torch.testing.assert_close(exported.module()(q[:, :, :3]), Attention()(q[:, :, :3]))


# Handing back


def handed_back(reason, call):
    """Returns the result of `call`, which warns the first time only."""
    with pytest.warns(UserWarning, match=f"{HANDED_BACK}: .*{reason}") as caught:
        call()
    assert sum(HANDED_BACK in str(warning.message) for warning in caught) == 1
    return call()


def nested():
    return torch.nested.nested_tensor(
        [torch.ones(3, 2, 8), torch.ones(5, 2, 8)], layout=torch.jagged
    ).transpose(1, 2)


UNSERVED = {
    "head dims": lambda f: f(*doubles(*[(1, 2, 5, 520)] * 3), is_causal=True, scale=0.1),
    "numbers of heads": lambda f: f(*doubles((6, 5, 8), (3, 5, 8), (2, 5, 8)), enable_gqa=True),
    "nested": lambda f: f(*[nested()] * 3).values(),
    "CausalBias": lambda f: f(*doubles((1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8)), causal_lower_right(3, 5)),
    "torch.func": lambda f: torch.func.grad(lambda q: f(q, q, q).sum())(*doubles((2, 5, 8))),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_what_cannot_be_served_goes_to_pytorch(reason, monkeypatch):
    def call(function):
        torch.manual_seed(0)
        return UNSERVED[reason](function)

    expected = call(pytorch)
    if reason != "CausalBias":  # It recognizes the function by this name.
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", twin)
    assert torch.equal(handed_back(reason, lambda: call(twin)), expected)


def test_each_reason_has_its_own_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reason in ["head dims", "numbers of heads"] * 2:
            UNSERVED[reason](twin)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_compile_hands_back_without_a_graph_break():
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    qkv = doubles(*[(2, 3, 5, 520)] * 3)
    torch.testing.assert_close(handed_back("head dims", lambda: compiled(*qkv)), pytorch(*qkv))


def call_on_gpu(function, dtype):
    q = torch.ones(2, 2, 16, 64, dtype=dtype, device="cuda")
    return function(q, q, q)


def test_fp32_goes_to_pytorch_on_a_gpu(cuda):
    out = handed_back("torch.float32", lambda: call_on_gpu(twin, torch.float32))
    assert torch.equal(out, call_on_gpu(pytorch, torch.float32))


def test_fp32_goes_to_pytorch_with_fake_tensors(monkeypatch):
    monkeypatch.setattr(sdpa, "_pytorch_attention", lambda *_, **__: "PyTorch's result")
    with FakeTensorMode():
        assert handed_back("torch.float32", lambda: call_on_gpu(twin, torch.float32)) == "PyTorch's result"


def test_a_build_without_kernels_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("flash_ext.attention.explanation.cuda_library_loaded", False)
    monkeypatch.setattr(limits, "_missing_from_build", limits._missing_from_build.__wrapped__)
    monkeypatch.setattr(sdpa, "_pytorch_attention", lambda *_, **__: "PyTorch's result")
    with FakeTensorMode():
        assert handed_back("pip install", lambda: call_on_gpu(twin, torch.float16)) == "PyTorch's result"


def test_a_copy_without_the_planner_hands_nothing_back(monkeypatch):
    """As when a kernel exported for the Hub patches a diffusers model."""
    monkeypatch.setattr("flash_ext.attention.explanation.cuda_library_loaded", True)
    monkeypatch.setattr(
        "flash_ext.attention.explanation.describe_gpu", lambda _: __import__("flash_ext._absent")
    )
    monkeypatch.setattr(limits, "_missing_from_build", limits._missing_from_build.__wrapped__)
    with FakeTensorMode():
        assert call_on_gpu(twin, torch.float16).shape == (2, 2, 16, 64)


# Errors

zeros = functools.partial(torch.zeros, dtype=torch.float16)
WRONG = [
    ({"key": None}, TypeError, "key must be a tensor, got None"),
    ({"query": zeros(2, 4, 5, 8).int()}, TypeError, "query must be a tensor of torch.float16 or"),
    ({"value": zeros(2, 4, 7, 8).float()}, TypeError, "value must be a tensor of torch.float16, got"),
    ({"query": zeros(8)}, ValueError, r"query must be \(..., seq, dim\)"),
    ({"key": zeros(2, 4, 7, 9)}, ValueError, "key must be .* with query's dim 8"),
    ({"value": zeros(4, 6, 8)}, ValueError, "value must be .* with key's seq 7"),
    ({"key": zeros(2, 2, 7, 8)}, ValueError, r"key must be broadcastable with \(2, 4\) .*enable_gqa=True"),
    ({"key": zeros(2, 3, 7, 8), "enable_gqa": True}, ValueError, "multiple of key's, got 4 and 3"),
    ({"attn_mask": zeros(5, 7).long()}, TypeError, "attn_mask must be a tensor of torch.bool or"),
    ({"attn_mask": zeros(1, 2, 4, 5, 7)}, ValueError, r"attn_mask must be broadcastable .*\(2, 4, 5, 7\)"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1"),
    ({"is_causal": 1}, TypeError, "is_causal must be True or False"),
]


@pytest.mark.parametrize(("changes", "error", "message"), WRONG, ids=[",".join(row[0]) for row in WRONG])
def test_what_pytorch_refuses_is_refused_by_name(changes, error, message):
    arguments = {"query": zeros(2, 4, 5, 8), "key": zeros(2, 4, 7, 8), "value": zeros(2, 4, 7, 8)} | changes
    with pytest.raises((RuntimeError, TypeError)):
        pytorch(**arguments)
    with pytest.raises(error, match=message):
        twin(**arguments)
