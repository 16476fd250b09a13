"""patch on modules that call PyTorch's scaled_dot_product_attention themselves."""

import copy
import functools
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import flash_ext

from .harness import assert_close, place, watch

WIDTH, HEADS = 128, 2


class Attention(nn.Module):
    """As small GPTs write it."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), dropout
        self.flash = hasattr(torch.nn.functional, "scaled_dot_product_attention")

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()

    def join(self, y):
        return self.out(y.transpose(1, 2).contiguous().view(y.size(0), -1, WIDTH))

    def forward(self, x):
        q, k, v = self.split(x)
        if self.flash:
            y = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, attn_mask=None, dropout_p=self.dropout if self.training else 0, is_causal=True
            )
        else:
            y = (q @ k.mT).softmax(-1) @ v
        return self.join(y)


class VisionAttention(Attention):
    """As timm writes it."""

    def __init__(self):
        super().__init__()
        self.head_dim, self.fused_attn = WIDTH // HEADS, True
        self.q_norm, self.k_norm = nn.RMSNorm(self.head_dim), nn.LayerNorm(self.head_dim)
        self.attn_drop = nn.Dropout(0.0)

    def forward(self, x, attn_mask=None):
        q, k, v = self.split(x)
        q, k = self.q_norm(q), self.k_norm(k)
        if not self.fused_attn:
            return self.join(self.attn_drop((q @ k.mT).softmax(-1)) @ v)
        return self.join(F.scaled_dot_product_attention(q, k, v, attn_mask, self.attn_drop.p))


class ByAlias(Attention):
    def forward(self, x):
        q, k, v = self.split(x)
        return self.join(sdpa(query=q, key=k, value=v, scale=0.2))


class ByLocalImport(Attention):
    def forward(self, x):
        from torch.nn.functional import scaled_dot_product_attention

        return self.join(scaled_dot_product_attention(*self.split(x)))


def helper(q, k, v, attend=sdpa):
    return attend(q, k[:, :1], v[:, :1], enable_gqa=True)


BACKENDS = {"sdpa": helper}


class ByTable(Attention):
    def forward(self, x):
        return self.join(BACKENDS["sdpa"](*self.split(x)))


class ByAttribute(Attention):
    def __init__(self):
        super().__init__()
        self.attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)

    def forward(self, x):
        return self.join(self.attend(*self.split(x)))


class ByName(Attention):
    def forward(self, x, name="scaled_dot_product_attention"):
        return self.join(getattr(F, name)(*self.split(x)))


class ByMethod(Attention):
    def attend(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)

    def forward(self, x):
        return self.join(self.attend(*self.split(x)) if self.flash else self.split(x)[2])


class ByBaseClass(Attention):
    def forward(self, x):
        return 2 * super().forward(x)


class CheckpointsAMethod(ByMethod):
    reentrant = False

    def forward(self, x):
        return self.join(checkpoint(self.attend, *self.split(x), use_reentrant=self.reentrant))


class CheckpointsAFunction(Attention):
    reentrant = False

    def forward(self, x):
        return self.join(checkpoint(sdpa, *self.split(x), None, self.dropout, use_reentrant=self.reentrant))


STYLES = [
    Attention,
    VisionAttention,
    ByAlias,
    ByLocalImport,
    ByTable,
    ByAttribute,
    ByName,
    ByMethod,
    ByBaseClass,
]


class Stack(nn.Module):
    def __init__(self, make, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.reentrant = nn.ModuleList(make() for _ in range(2)), reentrant

    def forward(self, x):
        for layer in self.layers:
            x = x + (
                layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
            )
        return x


def results(model, shape=(2, 9, WIDTH)):
    """The output, and all gradients."""
    torch.manual_seed(1)
    x = torch.randn(shape).half().to(next(model.parameters())).requires_grad_()
    model.zero_grad()
    out = model(x)
    (
        out.float() * torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out.device)
    ).sum().backward()
    return out.detach(), torch.cat([each.grad.flatten() for each in (x, *model.parameters())])


def assert_as_stock(actual, stock, **options):
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        exact, yardstick = results(copy.deepcopy(stock).float(), **options), results(stock, **options)
    for index, name in enumerate(("output", "gradients")):
        assert_close(name, actual[index], exact[index], yardstick[index], factor=2 + index)


def patched(make, device="cpu", **options):
    model = place(Stack(make, **options), device)
    flash_ext.patch(model)
    return model


def served(model):
    with watch() as calls:
        results(model)
    return len(calls.attention)


@pytest.mark.parametrize("style", STYLES)
def test_however_the_function_is_reached(device, style):
    model, stock = place(Stack(style), device), place(Stack(style), device)
    report = flash_ext.patch(model)
    assert [entry.path for entry in report.replaced if entry.part == "attention"] == ["layers.0", "layers.1"]
    with watch() as calls:
        actual = results(model)
    calls.assert_served()
    assert len(calls.attention) == 2 and served(stock) == 0
    assert_as_stock(actual, stock)
    assert not flash_ext.patch(model).replaced
    report.undo()
    assert served(model) == 0 and vars(model.layers[0]).keys() == vars(stock.layers[0]).keys()


def recording(graphs):
    def backend(graph, examples):
        graphs.append(" ".join(str(node.target) for part in graph.modules() for node in part.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    return backend


@pytest.mark.parametrize(
    ("style", "reentrant"),
    [*((style, None) for style in (*STYLES, CheckpointsAMethod)), (Attention, False)],
)
def test_compiles_as_one_graph(device, style, reentrant):
    model, graphs = patched(style, device, reentrant=reentrant), []
    actual = results(torch.compile(model, backend=recording(graphs), fullgraph=True))
    assert "flash_ext.attn_fwd" in graphs[0] and "scaled_dot_product" not in graphs[0]
    assert_as_stock(actual, place(Stack(style), device))


def test_compiled_layers_share_a_graph_but_not_with_a_stock_model():
    model, stock, graphs = patched(Attention), Stack(Attention), []
    backend = recording(graphs)
    for layer in (*model.layers, *stock.layers):
        layer.compile(backend=backend, fullgraph=True)
    torch.testing.assert_close(results(model), results(stock))
    assert ["flash_ext" in graph for graph in graphs] == [True, False]


class BreaksTheGraph(Attention):
    def forward(self, x):
        q, k, v = self.split(x)
        torch._dynamo.graph_break()
        return self.join(sdpa(q, k, v))


def test_a_graph_break_before_the_call():
    model, graphs = patched(BreaksTheGraph), []
    assert_as_stock(results(torch.compile(model, backend=recording(graphs))), Stack(BreaksTheGraph))
    assert any("flash_ext.attn_fwd" in graph for graph in graphs)
    assert not any("scaled_dot_product" in graph for graph in graphs) and served(Stack(Attention)) == 0


@pytest.mark.slow
def test_inductor(cuda):
    model = patched(VisionAttention, cuda, reentrant=False)
    torch.compiler.reset()
    assert_as_stock(results(torch.compile(model, fullgraph=True)), place(Stack(VisionAttention), cuda))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, x = patched(Attention), torch.randn(2, 9, WIDTH)
    exported = torch.export.export(model, (x,), strict=strict)
    assert "flash_ext.attn_fwd" in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), Stack(Attention)(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(device, reentrant, monkeypatch):
    monkeypatch.setattr(CheckpointsAMethod, "reentrant", reentrant)
    expected = results(patched(lambda: ByMethod(0.5), device))
    for model in (
        patched(lambda: ByMethod(0.5), device, reentrant=reentrant),
        patched(lambda: CheckpointsAMethod(0.5), device),
    ):
        with watch() as calls:
            torch.testing.assert_close(results(model), expected)
        assert len(calls.attention) == 4 and not calls.handed_back


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_would_recompute_without_us_is_handed_back(reentrant, monkeypatch):
    monkeypatch.setattr(CheckpointsAFunction, "reentrant", reentrant)
    make = functools.partial(CheckpointsAFunction, 0.5)
    with watch() as calls:
        torch.testing.assert_close(results(patched(make)), results(Stack(make)), rtol=0, atol=0)
    assert len(calls.handed_back) == 1


def test_other_threads_are_not_affected():
    model, stock, counts = patched(Attention), Stack(Attention), []

    def while_inside(*_):
        thread = threading.Thread(target=lambda: counts.extend([served(stock), served(other)]))
        thread.start()
        thread.join()

    other = patched(Attention)
    model.layers[0].qkv.register_forward_hook(while_inside)
    assert served(model) == 2 and counts == [0, 2]
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


def test_an_error_ends_the_redirection():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        patched(Attention)(torch.randn(2, 9, 3))
    assert served(Stack(Attention)) == 0


def test_wrong_arguments_give_pytorchs_error():
    layer = patched(VisionAttention).layers[0]
    with pytest.raises(RuntimeError, match="Expected attn_mask dtype"), pytest.warns(match="back to PyTorch"):
        layer(torch.randn(2, 9, WIDTH), torch.ones(9, 9, dtype=torch.long))


class SkipsAttention(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[2] if function is sdpa else function(*args, **(kwargs or {}))


def test_a_function_mode_sees_pytorchs_function():
    model, stock, x = patched(Attention), Stack(Attention), torch.randn(2, 9, WIDTH)
    with SkipsAttention():
        actual, expected = model(x), stock(x)
    assert torch.equal(actual, expected) and not torch.equal(actual, stock(x))


def test_the_math_backend_gives_double_backward(device):
    def second_gradient(model):
        x = torch.ones(2, 9, WIDTH, device=device).cumsum(1).sin().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    model = Stack(Attention).to(device)
    flash_ext.patch(model)
    torch.testing.assert_close(second_gradient(model), second_gradient(Stack(Attention).to(device)))


def test_torch_func():
    def gradient(model):
        return torch.func.grad(lambda x: model(x).square().sum())(torch.ones(2, 9, WIDTH).cumsum(1).sin())

    assert torch.equal(gradient(patched(Attention)), gradient(Stack(Attention)))


def test_fp32_is_handed_back_and_autocast_is_served(cuda):
    model = Stack(Attention).to(cuda)
    flash_ext.patch(model)
    assert served(model) == 0
    with torch.autocast(cuda, torch.float16):
        assert served(model) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_patched_and_del_frees_the_original(duplicate):
    original = patched(ByMethod)
    weight = weakref.ref(original.layers[0].qkv.weight)
    gc.disable()
    try:
        model = duplicate(original)
        del original
        assert weight() is None
    finally:
        gc.enable()
    assert served(model) == 2


def test_another_librarys_forward_is_kept():
    layer, x = Attention(), torch.randn(2, 9, WIDTH)
    layer.forward = theirs = lambda x: -Attention.forward(layer, x)
    expected, report = layer(x), flash_ext.patch(layer)
    torch.testing.assert_close(layer(x), expected)
    assert served(layer) == 1
    report.undo()
    assert layer.forward is theirs


@pytest.mark.parametrize(
    ("style", "setting", "value", "reason"),
    [
        (Attention, "flash", False, "its settings"),
        (ByMethod, "flash", False, "its settings"),
        (VisionAttention, "fused_attn", False, "its settings"),
        (VisionAttention, "head_dim", 520, "head dim"),
    ],
)
def test_a_call_that_never_reaches_our_kernel_is_reported_as_left(style, setting, value, reason):
    layer = style()
    setattr(layer, setting, value)
    report = flash_ext.patch(layer, norms=False, mlp=False)
    assert not report.replaced and reason in report.left[0].detail


class HasItsOwn(Attention):
    def could_be_fused(self):
        return hasattr(F, "scaled_dot_product_attention")

    def scaled_dot_product_attention(self, q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def forward(self, x):
        return self.join(self.scaled_dot_product_attention(*self.split(x)))


@pytest.mark.parametrize("make", [HasItsOwn, lambda: nn.MultiheadAttention(WIDTH, HEADS)])
def test_attention_that_is_computed_otherwise_is_reported_as_left(make):
    report = flash_ext.patch(make())
    assert not report.replaced and [entry.part for entry in report.left if entry.part == "attention"]


def test_a_class_without_source():
    names = {"nn": nn, "F": F}
    forward = "def forward(self, x): return F.scaled_dot_product_attention(x, x, super().forward(x))"
    exec(f"class A(nn.Linear):\n {forward}", names)
    layer = names["A"](WIDTH, WIDTH)
    assert flash_ext.patch(layer).replaced and served(layer) == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vit_tiny_patch16_224", {"depth": 2, "qk_norm": True}),
        ("eva02_tiny_patch14_224", {"depth": 2, "patch_size": 16}),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_timm(device, name, settings, checkpointing):
    timm = pytest.importorskip("timm")
    stock = place(timm.create_model(name, img_size=64, num_classes=10, **settings), device)
    nn.init.normal_(stock.head.weight)
    model, shape = copy.deepcopy(stock), (2, 3, 64, 64)
    model.set_grad_checkpointing(checkpointing)
    assert sum(entry.part == "attention" for entry in flash_ext.patch(model).replaced) == 2
    with watch() as calls:
        actual = results(model, shape=shape)
    calls.assert_served()
    assert len(calls.attention) == 2 + 2 * checkpointing
    assert_as_stock(actual, stock, shape=shape)
