"""What ran before patch runs after it, with the same results: norms, rotations, MLPs and patch as a whole."""

import contextlib
import copy
import sys
import types

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_ext
from flash_ext.integrations.layers import calling
from tests.support.accuracy import GRADIENT_FACTOR

from .harness import assert_close, place, watch, widened
from .models import build
from .patched_pairs import assert_same, ids, mlp_of, pair, small_model, step
from .test_patch import ROW_OPS, Gated, Scaler, calls_of

# Changes after patch


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Broadcasting(nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(1, keepdim=True)


def negate(module, args, out):
    return -out


CHANGES = {
    "a forward hook": lambda m: mlp_of(m).act_fn.register_forward_hook(negate),
    "a pre-hook": lambda m: mlp_of(m).act_fn.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "a backward hook": lambda m: mlp_of(m).act_fn.register_full_backward_hook(lambda _, d, __: (-d[0],)),
    "a backward pre-hook": lambda m: mlp_of(m).act_fn.register_full_backward_pre_hook(lambda _, d: (-d[0],)),
    "a hook on down": lambda m: mlp_of(m).down_proj.register_forward_hook(negate),
    "a hook on gate": lambda m: mlp_of(m).gate_proj.register_forward_hook(negate),
    "a hook on a norm": lambda m: m.model.norm.register_forward_hook(negate),
    "another activation": lambda m: setattr(mlp_of(m), "act_fn", nn.ReLU()),
    "the activation's forward": lambda m: setattr(mlp_of(m).act_fn, "forward", torch.tanh),
    "down's forward": lambda m: setattr(
        mlp_of(m).down_proj, "forward", lambda x: x.repeat(1, 1, 2)[..., :64]
    ),
    "a projection that broadcasts": lambda m: setattr(
        mlp_of(m), "up_proj", Broadcasting(64, 48).to(m.device)
    ),
    "eps": lambda m: setattr(m.model.norm, "variance_epsilon", 0.5),
    "eps as a tensor": lambda m: setattr(m.model.norm, "variance_epsilon", torch.tensor(0.5)),
    "one weight for all channels": lambda m: setattr(
        m.model.norm, "weight", nn.Parameter(m.model.norm.weight[:1])
    ),
    "a parametrized norm": lambda m: parametrize.register_parametrization(m.model.norm, "weight", Doubled()),
    "a parametrized down": lambda m: parametrize.register_parametrization(
        mlp_of(m).down_proj, "weight", Doubled()
    ),
    "pruning": lambda m: [
        prune.l1_unstructured(x, "weight", 0.5) for x in (m.model.norm, mlp_of(m).down_proj)
    ],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("patch_first", [True, False])
def test_a_change_takes_effect(device, change, patch_first):
    model, stock = (build("llama").to(device) for _ in range(2))
    before = step(stock)
    if patch_first:
        flash_ext.patch(model, attention=False)
    for each in (model, stock):
        torch.manual_seed(1)
        CHANGES[change](each)
    if not patch_first:
        flash_ext.patch(model, attention=False)
    expected = step(stock)
    assert_same(step(model), expected)
    embedding = "model.embed_tokens.weight"
    assert not torch.allclose(before[1][embedding], expected[1][embedding])


def test_a_hook_is_handed_back_with_one_warning_and_only_while_it_lasts():
    model, _ = pair()
    inputs, seen = {"input_ids": ids(model)}, []
    with mlp_of(model).act_fn.register_forward_hook(lambda *_: seen.append(1)):
        first, second = calls_of(model, inputs), calls_of(model, inputs)
    assert len(seen) == 2 and first.row_ops() == (5, 4, 1)
    assert (first.handed_back, second.handed_back) == (["its act_fn has a hook or another forward."], [])
    assert calls_of(model, inputs).row_ops() == ROW_OPS["llama"]


def test_global_hooks_see_every_module_once_and_no_test_input():
    def modules_seen(prepare):
        model, seen = build("llama"), []
        with torch_module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
            prepare(model)
            step(model)
        return seen

    assert modules_seen(lambda model: flash_ext.patch(model, attention=False)) == modules_seen(id)


class Limited(Gated):
    scale = 1.0

    def __init__(self):
        super().__init__(nn.GELU())
        self.config = types.SimpleNamespace(limit=None)

    def forward(self, x):
        return self.clamped(super().forward(x)) * self.scale

    def clamped(self, x):
        return x if self.config.limit is None else x.clamp(max=self.config.limit)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("", "scale", 3.0),
        ("config", "limit", 0.0),
        ("dropout", "p", 0.5),
        ("activation", "approximate", "tanh"),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_an_attribute_that_changes_takes_effect(path, name, value, compiled):
    layer, x = Limited(), torch.randn(5, 16)
    assert flash_ext.patch(layer).replaced
    torch.compiler.reset()
    run = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    before = run(x)
    setattr(getattr(layer, path) if path else layer, name, value)
    torch.manual_seed(1)
    expected = Limited.forward(layer, x)
    torch.manual_seed(1)
    assert torch.equal(run(x), expected) and not torch.equal(before, expected)


@pytest.mark.parametrize("name", ["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"])
def test_an_unchanged_activation_is_fused_in_a_copy_and_when_compiled(name):
    layer, targets = Gated(transformers.activations.ACT2FN[name]), []
    flash_ext.patch(layer)

    def backend(graph, examples):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(copy.deepcopy(layer), backend=backend, fullgraph=True)(torch.randn(5, 16))
    assert "flash_ext.glu.default" in targets


def test_code_that_is_replaced_in_the_library_takes_effect(monkeypatch):
    model, stock = pair()
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k))
    monkeypatch.setattr(source.LlamaMLP, "forward", lambda self, x: x.tanh())
    assert_same(step(model), step(stock))


def test_adapters_draw_their_random_numbers_in_the_same_order():
    layer, x = Gated(), torch.randn(5, 16)  # It calls its up projection first.
    flash_ext.patch(layer)
    for linear in (layer.a, layer.b):
        linear.register_forward_pre_hook(lambda _, args: functional.dropout(args[0]))
    torch.manual_seed(1)
    expected = Gated.forward(layer, x)
    torch.manual_seed(1)
    assert_same(layer(x), expected)


# Lent weights and transforms


def test_backward_uses_the_weights_that_were_lent(device):
    mlp, x = mlp_of(pair(device)[0]), torch.randn(5, 64, device=device, requires_grad=True)
    zeros = torch.zeros_like(mlp.down_proj.weight, requires_grad=True)
    with watch() as calls:
        functional_call(mlp, {"down_proj.weight": zeros}, x).sum().backward()
    assert calls.counts["glu"] == 1 and not x.grad.any()
    assert zeros.grad.any() and mlp.down_proj.weight.grad is None


def test_a_weight_that_changes_before_backward_is_an_error_as_in_pytorch():
    mlp = mlp_of(pair()[0])
    out = mlp(torch.randn(5, 64))
    with torch.no_grad():
        mlp.down_proj.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def dual(loss, weights, tokens):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(weight, weight.cos()) for name, weight in weights.items()}
        return forward_ad.unpack_dual(loss(duals, tokens)).tangent


def lent(loss, weights, tokens):
    return torch.autograd.grad(
        loss({name: w.requires_grad_() for name, w in weights.items()}, tokens), [*weights.values()]
    )


TRANSFORMS = {
    "grad": lambda loss, w, x: torch.func.grad(loss)(w, x),
    "vjp": lambda loss, w, x: torch.func.vjp(lambda w: loss(w, x), w)[1](x.new_ones((), dtype=torch.float32)),
    "jvp": lambda loss, w, x: torch.func.jvp(lambda w: loss(w, x), (w,), (w,)),
    "vmap of grad": lambda loss, w, x: torch.vmap(torch.func.grad(loss), (None, 0))(w, x[:, None]),
    "grad of grad": lambda loss, w, x: torch.func.grad(
        lambda w: torch.func.grad(loss)(w, x)["model.norm.weight"].square().sum()
    )(w),
    "dual tensors": dual,
    "functional_call": lent,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(device, transform):
    def result(model):
        def loss(weights, tokens):
            return functional_call(model, weights, tokens, {"use_cache": False}).logits.sin().mean()

        return TRANSFORMS[transform](
            loss, {n: 1.1 * p.detach() for n, p in model.named_parameters()}, ids(model)
        )

    model, stock = build("llama").to(device), build("llama").to(device)
    flash_ext.patch(model, attention=transform != "functional_call")
    assert_same(result(model), result(stock))


def penalty_gradients(model):
    weights = list(model.parameters())
    loss = model(ids(model), use_cache=False).logits.float().sin().mean()
    first = torch.autograd.grad(loss, weights, create_graph=True)
    second = torch.autograd.grad(sum(each.float().square().sum() for each in first), weights)
    return torch.cat([each.flatten() for each in second])


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_double_backward(device, name, checkpointed):
    model, stock = (place(build(name), device).train() for _ in range(2))
    flash_ext.patch(model)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with watch() as calls:
        actual = penalty_gradients(model)
    calls.assert_served()
    assert all(calls.counts[op] for op in ("attn_bwd", "rms_norm_bwd", "glu_bwd"))
    exact = penalty_gradients(widened(stock))
    assert_close("gradients", actual, exact, penalty_gradients(stock), GRADIENT_FACTOR)


def test_the_math_backend_leaves_row_operations_on_our_kernels():
    model, _ = pair()
    with sdpa_kernel(SDPBackend.MATH):
        calls = calls_of(model, {"input_ids": ids(model)})
    assert calls.row_ops() == ROW_OPS["llama"] and not calls.handed_back


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_double_backward_under_the_math_backend(device, backend):
    def second_gradients(model):
        weights = list(model.parameters())
        with sdpa_kernel(SDPBackend.MATH):
            first = torch.autograd.grad(model(ids(model)).logits.sin().mean(), weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), weights)

    model, stock = build("llama", backend).to(device), build("llama", backend).to(device)
    flash_ext.patch(model)
    assert_same(second_gradients(model), second_gradients(stock))


# Modes


class Altering(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        return 1.5 * out if function in (functional.silu, torch.rsqrt, torch.Tensor.neg) else out


def test_a_function_mode_sees_pytorchs_functions(device):
    model, stock = pair(device)
    assert_same(step(model, Altering), step(stock, Altering))


def test_patching_inside_a_mode_does_not_depend_on_it():
    model = build("llama")
    with Altering(), FlopCounterMode(display=False) as counter:
        report = flash_ext.patch(model)
    assert not report.left and counter.get_total_flops() == 0


def test_a_default_device_hands_nothing_back(device):
    model, _ = pair(device)
    inputs = {"input_ids": ids(model)}
    with torch.device(device):
        assert calls_of(model, inputs).row_ops() == ROW_OPS["llama"]


def test_flops_are_counted_as_before():
    def counts(model):
        with FlopCounterMode(display=False) as counter:
            step(model)
        return {name: flops for name, flops in counter.get_flop_counts().items() if "Llama" in name}

    model, stock = pair()
    assert counts(model) == counts(stock)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("cause", ["mode", "hook"])
def test_a_checkpoint_repeats_a_hand_back_whose_cause_has_gone(device, cause, reentrant):
    def gradients(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        losses = []
        for passive in (False, True, False):
            with contextlib.ExitStack() as stack:
                if passive and cause == "mode":
                    stack.enter_context(Passive())
                elif passive:
                    stack.enter_context(mlp_of(model).act_fn.register_forward_hook(lambda *_: None))
                losses.append(model(ids(model), use_cache=False).logits.sin().mean())
        sum(losses).backward()
        return [p.grad for p in model.parameters()]

    model, stock = pair(device)
    assert_same(gradients(model), gradients(stock))


class Passive(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def test_selective_checkpointing(device):
    def gradients(model):
        def contexts():
            return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

        model.train().gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        return step(model)

    model, stock = pair(device)
    assert_same(gradients(model), gradients(stock))


def test_saved_tensor_hooks_may_be_forbidden():
    model, stock = pair()
    with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
        assert_same(step(model), step(stock))


# Inputs


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass_is_handed_back(device):
    model, stock = small_model().to(device), small_model().to(device)
    flash_ext.patch(model)
    x = torch.randn(5, 16, device=device).as_subclass(Tagged)
    with watch() as calls:
        out = model(x)
    assert type(out) is Tagged and torch.equal(out, stock(x)) and not calls.counts


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: setattr(norm, "weight", nn.Parameter(torch.rand(1))),
        lambda norm: setattr(norm, "weight", nn.Parameter(torch.rand(5, 16))),
        lambda norm: setattr(norm, "eps", -1e-3),
        lambda norm: setattr(norm, "eps", torch.tensor(0.5)),
    ],
    ids=["one weight", "a weight for each row", "negative eps", "eps as a tensor"],
)
def test_a_norm_that_the_op_does_not_take_is_handed_back(device, change):
    layer, x = Scaler(), torch.randn(5, 16, device=device)
    flash_ext.patch(layer)
    change(layer)
    with watch() as calls:
        assert torch.equal(layer.to(device)(x), Scaler.forward(layer, x))
    assert calls.handed_back and not calls.counts


def test_nested_tensors_are_handed_back():
    layer, x = (
        Gated(),
        torch.nested.nested_tensor([torch.randn(3, 16), torch.randn(5, 16)], layout=torch.jagged),
    )
    flash_ext.patch(layer)
    assert torch.equal(layer(x).values(), Gated.forward(layer, x).values())


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 1, 0, 3), (0, 3, 1, 2)], ids=str)
@pytest.mark.parametrize("make", [Scaler, lambda: nn.RMSNorm(16)], ids=["written out", "PyTorch's"])
def test_a_norm_keeps_the_memory_order_that_a_view_may_rely_on(device, make, order):
    layer = make().to(device)
    x = torch.empty_permuted((2, 3, 5, 16), order, device=device).normal_()
    expected = layer(x)
    flash_ext.patch(layer)
    with watch() as calls:
        torch.testing.assert_close(layer(x), expected, check_stride=True)
    assert calls.counts["rms_norm"] == 1


class NormOfTheFourthDimension(Scaler):
    def forward(self, x):
        return x * (x.square().mean(3, keepdim=True) + self.eps).rsqrt() * self.weight


class WideningGate(Gated):
    def forward(self, x):
        return self.c(self.a(x).float() * functional.silu(self.b(x)))


class ScaledByABuffer(Scaler):
    def __init__(self):
        super().__init__()
        self.gain = nn.Buffer(torch.ones(()))

    def forward(self, x):
        return super().forward(x) * self.gain


@pytest.mark.parametrize("make", [NormOfTheFourthDimension, WideningGate, ScaledByABuffer])
def test_a_layer_that_agrees_by_coincidence_is_left(make):
    report = flash_ext.patch(make(), attention=False)
    assert not report.replaced and len(report.left) == 1


@pytest.mark.parametrize(
    ("capability", "built", "served"),
    [((7, 5), (80, 90), False), ((8, 6), (80, 90), True), ((10, 0), (90,), True), ((8, 0), (75, 90), False)],
)
def test_a_gpu_that_the_build_lacks_is_handed_back(monkeypatch, capability, built, served):
    monkeypatch.setattr(calling, "why_no_cuda_kernels", lambda: None)
    monkeypatch.setattr(calling, "build_info", lambda: types.SimpleNamespace(archs=built))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (calling._why_no_kernel.__wrapped__(torch.device("cuda", 0), torch.float16) is None) == served


def test_a_build_without_cuda_kernels_is_handed_back(cuda, monkeypatch):
    model, stock = pair(cuda)
    monkeypatch.setattr(calling, "why_no_cuda_kernels", lambda: "nvcc was not found")
    monkeypatch.setattr(calling, "_why_no_kernel", calling._why_no_kernel.__wrapped__)
    with watch() as calls:
        assert_same(step(model), step(stock))
    assert not calls.counts and len(calls.handed_back) == 3
