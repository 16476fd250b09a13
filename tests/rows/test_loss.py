"""linear_cross_entropy, against PyTorch's cross-entropy of all the logits."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import flash_ext
from flash_ext._ops import loss_chunks
from tests.support.accuracy import GRADIENT_FACTOR, assert_accurate, assert_identical, relative_error
from tests.support.memory import Guarded, peak_gpu_bytes, poison_free_memory

TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
ALL_OPTIONS = {"label_smoothing": 0.1, "softcap": 3.0, "scale": 0.7, "ignore_index": 5}
ours = flash_ext.linear_cross_entropy


@pytest.fixture
def small_chunks(monkeypatch):
    """A few hundred tokens then span chunks on a GPU too."""
    monkeypatch.setattr(loss_chunks, "_chunk_size", lambda *_: 128)


def formula(hidden, weight, target, bias=None, softcap=None, scale=1.0, **options):
    logits = functional.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(logits.reshape(-1, len(weight)), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def problem(device, dtype, shape=(3, 100), words=203, width=24, bias=False, ignored=None):
    """The head's tensors by name, and targets of which a third are `ignored`."""
    head = {"hidden": torch.randn(*shape, width), "weight": torch.randn(words, width) * 2 / width**0.5}
    head |= {"bias": torch.randn(words)} if bias else {}
    target = torch.randint(words, shape)
    if ignored is not None:
        target[torch.rand(shape) < 1 / 3] = ignored
    return {name: x.to(device, dtype) for name, x in head.items()}, target.to(device)


def results(function, head, target, *, frozen=(), loss_scale=1.0, **options):
    leaves = {name: x.detach().requires_grad_(name not in frozen) for name, x in head.items()}
    loss = function(target=target, **leaves, **options)
    dloss = torch.randn(loss.shape, generator=torch.Generator().manual_seed(1)) * loss_scale
    loss.backward(dloss.to(loss))
    return {"loss": loss.detach()} | {name: x.grad for name, x in leaves.items() if name not in frozen}


def assert_right(head, target, function=ours, **options):
    exact = results(formula, {name: x.double() for name, x in head.items()}, target, **options)
    yardstick = results(formula, head, target, **options)
    poison_free_memory(target.device)
    actual = results(function, head, target, **options)
    for name, x in actual.items():
        assert x.dtype == (torch.float32 if name == "loss" else head[name].dtype)
        triple = (torch.atleast_1d(each[name]) for each in (actual, exact, yardstick))
        assert_accurate(name, *triple, factor=GRADIENT_FACTOR, floor=2e-6 * exact[name].abs().max().item())
    return actual


@TYPES
@REDUCTIONS
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "all options"])
def test_accuracy(device, small_chunks, dtype, reduction, plain):
    head, target = problem(device, dtype, bias=not plain, ignored=None if plain else 5)
    assert_right(head, target, reduction=reduction, **{} if plain else ALL_OPTIONS)


@TYPES
@pytest.mark.parametrize("frozen", [(), ("hidden",)], ids=["all trained", "weight and bias"])
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "all options"])
def test_few_tokens_keep_the_gradient_of_their_logits(device, dtype, frozen, plain):
    head, target = problem(device, dtype, (150,), width=160, bias=not plain, ignored=None if plain else 5)
    assert loss_chunks.keeps_logits(head["hidden"], dtype, [True] * 3)
    assert_right(head, target, frozen=frozen, **{} if plain else ALL_OPTIONS)


def test_few_tokens_need_no_sums_of_the_weight(cuda):
    head, target = problem(cuda, torch.bfloat16, (256,), 32003, 2048)
    _, peak = peak_gpu_bytes(lambda: results(ours, head, target))
    assert peak < 1.5 * head["weight"].nbytes


@TYPES
@pytest.mark.parametrize("words", [1, 7, 8, 2049, 50257, 151936, 262147])
@pytest.mark.parametrize("options", [(0.0, 0.0, 1.0), (0.1, 3.0, 0.7)], ids=["plain", "all options"])
def test_the_row_kernel(cuda, dtype, words, options):
    """The widest rows exceed shared memory. Targets lie at both ends, and padding is not read as a word."""
    logits = functional.pad(torch.randn(6, words) * 3, (0, -words % 8), value=math.nan).to(dtype)
    target = torch.tensor([0, words - 1, words // 2, -100, words * 7 // 8, words // 3])
    gains, rest = torch.randn(6) * 2**12, (words, 0, -100, *options)
    smoothing, softcap, scale = options
    scaled = (logits[:, :words].double() * scale).requires_grad_()
    capped = softcap * torch.tanh(scaled / softcap) if softcap else scaled
    losses = functional.cross_entropy(capped, target, reduction="none", label_smoothing=smoothing)
    expected = functional.pad(torch.autograd.grad(losses, scaled, gains.double())[0], (0, -words % 8))

    guarded = Guarded(logits.to(cuda))
    loss_only = loss_chunks.cross_entropy_rows(guarded.tensor, target.to(cuda), None, *rest)
    guarded.assert_intact()
    actual = loss_chunks.cross_entropy_rows(guarded.tensor, target.to(cuda), gains.to(cuda), *rest)
    assert_identical("losses", loss_only, actual)
    torch.testing.assert_close(actual.cpu().double(), losses.detach(), rtol=1e-5, atol=2e-5)
    # Where the softmax cancels against the smoothing, fp32's errors are relative to those two.
    rtol, atol = max(torch.finfo(dtype).eps, 1e-4), 1e-4 * 2**13 / words
    torch.testing.assert_close(guarded.tensor.cpu().double(), expected, rtol=rtol, atol=atol)
    guarded.tensor.copy_(logits.to(cuda))
    guarded.assert_intact("the margins")


@pytest.mark.parametrize(("words", "width"), [(1, 8), (9, 1), (64, 37), (4099, 16)])
def test_any_vocabulary_and_width(device, words, width):
    assert_right(*problem(device, torch.bfloat16, (33,), words, width, bias=True, ignored=-100))


def test_real_sizes_in_bounded_memory(cuda):
    tokens, words, width = 9000, 32003, 256
    head, target = problem(cuda, torch.bfloat16, (tokens,), words, width)
    target[::50] = -100
    expected = results(formula, {name: x.float() for name, x in head.items()}, target)
    stock = results(formula, head, target)
    actual, peak = peak_gpu_bytes(lambda: results(ours, head, target))
    assert peak < tokens * words * 2 * 0.6
    for name in head:
        assert relative_error(actual[name], expected[name]) < 1.2 * relative_error(
            stock[name], expected[name]
        )
    assert_identical("dweight", results(ours, head, target)["weight"], actual["weight"])


@REDUCTIONS
@pytest.mark.parametrize("frozen", [("weight",), ("hidden", "bias"), ("hidden", "weight")], ids=str)
def test_frozen_inputs(device, small_chunks, reduction, frozen):
    head, target = problem(device, torch.float32, bias=True, ignored=-100)
    assert_right(head, target, reduction=reduction, frozen=frozen)


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"), [("mean", (), 3), ("sum", ("weight",), 2), ("none", (), 4)]
)
@pytest.mark.parametrize("width", [24, 320])
def test_ignored_tokens_and_a_frozen_weight_cost_no_product(reduction, frozen, products, width):
    head, target = problem("cpu", torch.float32, words=200, width=width, ignored=-100)
    run = partial(results, ours, head, target, reduction=reduction, frozen=frozen)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        run()
    done = sum(event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))
    per_token = products * 2 * head["weight"].numel()
    assert done == per_token * int((target != -100).sum())
    with FlopCounterMode(display=False) as counter:
        run()
    assert counter.get_total_flops() == per_token * target.numel()


@REDUCTIONS
@pytest.mark.parametrize("tokens", [0, 4])
def test_no_token_counts(device, reduction, tokens):
    head, target = problem(device, torch.float32, (tokens,), bias=True)
    target.fill_(-100)
    poison_free_memory(device)
    actual, expected = (results(each, head, target, reduction=reduction) for each in (ours, formula))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_chunks_are_summed_in_fp32(device, small_chunks):
    """With 64 equal chunks, bf16 sums would drift by several steps. One rounding leaves half a step."""
    head, target = problem(device, torch.bfloat16, (128,), words=16, width=8)
    once = results(ours, head, target)["weight"]
    repeated = results(ours, head | {"hidden": head["hidden"].repeat(64, 1)}, target.repeat(64))["weight"]
    assert relative_error(repeated, once.double()) < 5e-4


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_keeps_the_gradients_of_unlikely_words(device, reduction):
    head, target = problem(device, torch.float16, (64,), bias=True)
    head["bias"][100:] -= 12
    options = {"reduction": reduction, "loss_scale": 2.0**12}
    exact = results(formula, {name: x.double() for name, x in head.items()}, target % 100, **options)
    actual = results(ours, head, target % 100, **options)
    assert relative_error(actual["weight"][100:], exact["weight"][100:]) < 0.01


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_loss_scale_that_is_too_large_shows(device, reduction):
    actual = results(ours, *problem(device, torch.float16), reduction=reduction, loss_scale=1e9)
    assert not actual["weight"].isfinite().all() and not actual["hidden"].isfinite().all()


def test_large_logits_and_words_that_are_ruled_out(device):
    head, target = problem(device, torch.float32, bias=True)
    head["bias"] += 3000
    head["bias"][:100] = -math.inf
    assert_right(head, target.clamp(min=100), reduction="none")


def test_autocast(device, half_dtype):
    head, target = problem(device, torch.float32, bias=True)
    under_autocast = torch.autocast(device, half_dtype)(ours)
    actual = results(under_autocast, head | {"hidden": head["hidden"].to(half_dtype)}, target)
    expected = results(ours, {name: x.to(half_dtype) for name, x in head.items()}, target)
    assert actual["weight"].dtype == torch.float32
    for name, x in expected.items():
        assert_identical(name, actual[name].to(x.dtype), x)


def test_tied_weights_and_double_backward(device):
    head, target = problem(device, torch.float32, (40,), bias=True, ignored=5)

    def derivatives(function):
        weight, bias = (head[name].clone().requires_grad_() for name in ("weight", "bias"))
        loss = function(weight[:40].tanh(), weight, target, bias=bias, **ALL_OPTIONS)
        first = torch.autograd.grad(loss.square(), (weight, bias), create_graph=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in first), (weight, bias))

    torch.testing.assert_close(derivatives(ours), derivatives(formula))


def test_strided_inputs_stay_intact_and_backward_repeats(device):
    head, target = problem(device, torch.bfloat16, (2, 60), words=208, width=48)
    hidden, weight = Guarded(head["hidden"], offset=1), Guarded(head["weight"].T[:24])
    views = {"hidden": hidden.tensor[..., ::2].transpose(0, 1), "weight": weight.tensor.T}
    assert_right(views, target.T)
    loss = ours(views["hidden"], views["weight"].requires_grad_(), target.T)
    first, second = (torch.autograd.grad(loss * 3, views["weight"], retain_graph=True)[0] for _ in range(2))
    assert_identical("dweight", second, first)
    hidden.assert_intact()
    weight.assert_intact()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compile(device, reduction):
    torch._dynamo.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (20, 31):
        head, target = problem(device, torch.float32, (tokens,), bias=True, ignored=5)
        assert_right(head, target, compiled, reduction=reduction, **ALL_OPTIONS)


def test_vmap(device):
    head, target = problem(device, torch.float32, (2, 9))

    def mapped(hidden, weight, target, reduction):
        return torch.vmap(partial(ours, reduction=reduction), (0, None, 0))(hidden, weight, target)

    assert_right(head, target, mapped, reduction="none")


@pytest.mark.parametrize("wrong", [-1, 203, 2**32])
def test_a_wrong_target_is_an_error(device, wrong):
    head, target = problem(device, torch.float32)
    target[1, 7] = wrong
    with pytest.raises(ValueError, match=rf"target\[107\] must be between 0 and 202.* got {wrong}"):
        ours(target=target, **head)


@pytest.mark.parametrize("width", [24, 160])
def test_a_graph_replays_other_targets_and_reports_wrong_ones(cuda, small_chunks, width):
    head, target = problem(cuda, torch.bfloat16, (300,), width=width)
    leaves = [x.requires_grad_() for x in head.values()]

    def step():
        loss = ours(*leaves, target)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    target[::3] = -100
    graph.replay()
    for actual, expected in zip(replayed, step(), strict=True):
        assert relative_error(actual, expected.double()) < 2**-8
    target[200] = 203
    graph.replay()
    with pytest.raises(RuntimeError, match=r"linear_cross_entropy.*target\[200\] must be between 0 and 202"):
        flash_ext.check()
    assert replayed[0].isnan()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden": torch.ones(4, 8).double()}, TypeError, "the type of hidden"),
        ({"weight": torch.ones(5, 7)}, ValueError, r"weight must have shape \(words, 8\)"),
        ({"weight": torch.ones(0, 8)}, ValueError, "at least one word"),
        ({"weight": torch.ones(5, 8).half()}, TypeError, "without autocast"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(5,\)"),
        ({"target": [0] * 4}, TypeError, "target must be a tensor"),
        ({"target": torch.zeros(4)}, TypeError, "torch.int64"),
        ({"target": torch.zeros(2, 2).long()}, ValueError, r"target must have shape \(4,\)"),
        ({"target": torch.zeros(4, device="meta").long()}, ValueError, "target must be on cpu"),
        ({"reduction": "batchmean"}, ValueError, "reduction"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"scale": math.nan}, ValueError, "scale"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"hidden": torch.ones(4, 8), "weight": torch.ones(5, 8), "target": torch.zeros(4).long()}
    with pytest.raises(error, match=message):
        ours(**arguments | change)
