"""flash_ext.patch on transformers models and on plain modules."""

import copy
import pickle
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_ext

from .harness import CountProducts, assert_close, assert_matches, place, results, watch, widened, working_type
from .models import batch, build, tokenizer

# Calls of rms_norm, rope and glu in one forward pass.
ROW_OPS = {
    "llama": (5, 4, 2),
    "qwen3": (9, 4, 2),
    "mistral": (5, 4, 2),
    "gemma2": (9, 4, 2),
    "gemma3_text": (13, 4, 2),
    "gpt_oss": (5, 4, 0),
    "deepseek_v3": (9, 4, 2),
    "phi3": (5, 4, 2),
    "cohere": (0, 4, 2),
    "bert": (0, 0, 0),
    "bart": (0, 0, 0),
    "t5": (12, 0, 0),
}


def calls_of(model, inputs):
    with watch() as calls:
        model(**inputs)
    return calls


@pytest.mark.parametrize("name", ROW_OPS)
def test_logits_and_gradients(device, name):
    model, eager = place(build(name), device), place(build(name), device)
    flash_ext.patch(model)
    assert list(model.state_dict()) == list(eager.state_dict())
    calls = assert_matches(model, eager, *batch(name, device))
    calls.assert_served()
    assert calls.row_ops() == ROW_OPS[name]


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "t5"])
def test_norms_keep_their_rounding_and_types(name):
    norm = next(module for module in build(name).modules() if "Norm" in type(module).__name__)
    patched = copy.deepcopy(norm)
    assert flash_ext.patch(patched).replaced
    x = torch.randn(50, 64)
    half, full = torch.bfloat16, torch.float32
    for input_type, weight_type in ((half, full), (full, half), (half, half)):
        actual, expected = (module.to(weight_type)(x.to(input_type)) for module in (patched, norm))
        assert actual.dtype == expected.dtype
    assert (actual != expected).float().mean() < 0.01  # The other rounding changes about a quarter.


def test_undo_and_other_models(device):
    model = place(build("qwen3", "sdpa"), device)
    sibling = place(type(model)(model.config), device)
    inputs, _ = batch("qwen3", device)
    before, random_state = model(**inputs).logits, torch.get_rng_state()
    report = flash_ext.patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not calls_of(sibling, inputs).counts

    again = flash_ext.patch(model)
    assert not again.replaced and {entry.detail for entry in again.left} == {"it is patched already"}
    again.undo()
    assert calls_of(model, inputs).row_ops() == ROW_OPS["qwen3"]

    report.undo()
    report.undo()
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(model(**inputs).logits, before)


@pytest.mark.parametrize(
    ("part", "op"), [("attention", "attn_fwd_train"), ("norms", "rms_norm"), ("rope", "rope"), ("mlp", "glu")]
)
def test_each_part_alone(part, op):
    model = build("llama")
    report = flash_ext.patch(model, **{name: name == part for name in ("attention", "norms", "rope", "mlp")})
    assert {entry.part for entry in report.replaced} == {part}
    assert set(calls_of(model, batch("llama", "cpu")[0]).counts) == {op}


def test_the_report_says_what_was_left_and_why():
    text = str(flash_ext.patch(build("gpt_oss")))
    assert "5 x GptOssRMSNorm: rms_norm\n" in text
    assert "2 x GptOssExperts: its parameters are not" in text.partition("Left:")[2]
    bloom = build("bloom")
    assert "BloomModel: it computes attention itself" in str(flash_ext.patch(bloom))
    assert bloom.config._attn_implementation == "eager"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(device, duplicate):
    # With the kernels package, a stock Llama cannot be pickled.
    original = place(build("phi3"), device)
    report = flash_ext.patch(original)
    model = duplicate(original)
    report.undo()
    for parameter in original.parameters():
        parameter.detach().zero_()
    calls = assert_matches(model, place(build("phi3"), device), *batch("phi3", device))
    calls.assert_served()
    assert calls.row_ops() == ROW_OPS["phi3"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    model = place(build("qwen3"), device).train()
    flash_ext.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = assert_matches(model, place(build("qwen3"), device), *batch("qwen3", device))
    calls.assert_served()
    assert len(calls.attention) == 4


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(device, patch_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(
            target_modules="all-linear", init_lora_weights=False, modules_to_save=["norm"]
        )
        return place(peft.get_peft_model(model, config), device)

    model = build("llama")
    if patch_first:
        flash_ext.patch(model)
    model = adapted(model)
    if not patch_first:
        flash_ext.patch(model)
    calls = assert_matches(model, adapted(build("llama")), *batch("llama", device))
    calls.assert_served()
    assert calls.row_ops() == ROW_OPS["llama"]


@pytest.mark.parametrize(("padding", "use_cache"), [(None, True), (None, False), ("left", False)])
def test_compiles_as_one_graph(device, padding, use_cache):
    model, eager = place(build("gemma3_text"), device), place(build("gemma3_text"), device)
    flash_ext.patch(model)
    inputs, real = batch("gemma3_text", device, padding)
    inputs["use_cache"] = use_cache
    traced = set()

    def backend(graph, examples):
        traced.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    actual = results(torch.compile(model, backend=backend, fullgraph=True), inputs, real)
    exact, yardstick = results(widened(eager), inputs, real), results(eager, inputs, real)
    for index, name in enumerate(("logits", "gradients")):
        assert_close(name, actual[index], exact[index], yardstick[index], factor=2 + index)
    expected = ["rms_norm", "qk_norm_rope", "glu", "attn_fwd_train"]
    assert {f"flash_ext.{op}.default" for op in expected} <= traced


def test_layers_share_one_compiled_graph():
    model, (inputs, _) = build("qwen3"), batch("qwen3", "cpu")
    flash_ext.patch(model)
    expected, graphs = model(**inputs).logits, []

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    torch.testing.assert_close(model(**inputs, use_cache=False).logits, expected)
    assert len(graphs) == 1


def test_the_mlp_keeps_no_product_and_repeats_no_matrix_product():
    stock = build("llama").model.layers[0].mlp
    patched = copy.deepcopy(stock)
    flash_ext.patch(patched)
    x, kept, counts = torch.randn(5, 64, requires_grad=True), [], []
    for mlp in (stock, patched):
        saved = set()

        def keep(tensor, saved=saved):
            if tensor.shape == (5, 48):
                saved.add(tensor.data_ptr())
            return tensor

        with CountProducts() as products, saved_tensors_hooks(keep, lambda t: t):
            mlp(x).sum().backward()
        kept.append(len(saved))
        counts.append(products.count)
    assert kept == [4, 2] and counts == [9, 9]


def test_the_mlp_frees_its_product_and_unpacks_each_tensor_once():
    mlp, offloaded, results = build("llama").model.layers[0].mlp, [], []
    flash_ext.patch(mlp)
    x = torch.randn(2, 5, 64, requires_grad=True)

    def offload(tensor):
        offloaded.append([tensor.clone()])
        return offloaded[-1]

    class WatchGates(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if op._opname == "glu":
                results.extend(StorageWeakRef(each.untyped_storage()) for each in (*args[:2], out))
            return out

    with WatchGates(), saved_tensors_hooks(offload, list.pop):
        out = mlp(x)
    assert [storage.expired() for storage in results] == [True] * 3
    gradients = [torch.autograd.grad(y.sum(), (x, *mlp.parameters())) for y in (out, mlp(x))]
    torch.testing.assert_close(*gradients)
    assert not any(offloaded)


def test_a_checkpointed_mlp_repeats_no_more_matrix_products_than_stock():
    stock = build("llama").model.layers[0].mlp
    patched = copy.deepcopy(stock)
    flash_ext.patch(patched)
    x, flops = torch.randn(5, 64, requires_grad=True), []
    for mlp in (stock, patched):
        with FlopCounterMode(display=False) as counter:
            checkpoint(mlp, x, use_reentrant=False).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shape", [(64,), (5, 64), (2, 5, 64), (0, 64)], ids=str)
def test_an_mlp_with_a_bias_trains_and_its_result_may_change_in_place(device, shape, autocast):
    stock = build("llama").model.layers[0].mlp.to(device)
    stock.down_proj.bias = nn.Parameter(torch.randn(64, device=device))
    patched = copy.deepcopy(stock)
    flash_ext.patch(patched)
    x, direction = torch.randn(2, *shape, device=device)

    def outcome(mlp, autocast):
        leaf = x.clone().requires_grad_()
        with torch.autocast(device, torch.float16, enabled=autocast):
            out = mlp(leaf)
        out += 1
        return out, *torch.autograd.grad((out * direction).sum(), (leaf, *mlp.parameters()))

    tolerance = 1e-2 if autocast else 1e-5
    for ours, theirs in zip(outcome(patched, autocast), outcome(stock, autocast), strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("patch_first", [False, True])
def test_cpu_offload(device, patch_first):
    accelerate = pytest.importorskip("accelerate")
    model, eager = (build("qwen3").to(working_type(device)) for _ in range(2))
    if patch_first:
        flash_ext.patch(model)
    accelerate.cpu_offload(model, torch.device(device))
    if not patch_first:
        assert not flash_ext.patch(model).left
    inputs, real = batch("qwen3", device, "left")
    with torch.no_grad(), watch() as calls:
        actual, exact, yardstick = (
            each(**inputs).logits[real] for each in (model, widened(eager.to(device)), eager)
        )
    assert_close("logits", actual, exact, yardstick)
    calls.assert_served()
    assert calls.row_ops() == ROW_OPS["qwen3"] and calls.attention[0].bias is None


@pytest.mark.parametrize("patch_first", [False, True])
def test_liger(device, patch_first, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    model = place(build("qwen3"), device)
    source = sys.modules[type(model).__module__]
    for name in ("apply_rotary_pos_emb", "Qwen3RMSNorm", "Qwen3MLP"):  # Liger replaces these for good.
        monkeypatch.setattr(source, name, getattr(source, name))
    if patch_first:
        flash_ext.patch(model)
    liger.apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False)
    report = flash_ext.patch(model)
    assert {entry.part for entry in report.replaced} == (set() if patch_first else {"attention"})
    assert {entry.detail for entry in report.left if entry.part in ("norms", "mlp")} == {
        "Liger has replaced it"
    }
    if device == "cuda":  # Liger's kernels run nowhere else.
        monkeypatch.undo()
        calls = assert_matches(model, place(build("qwen3"), device), *batch("qwen3", device))
        calls.assert_served()
        assert calls.row_ops() == (0, 4 * patch_first, 0)


def test_a_model_on_the_meta_device_can_be_patched_without_gradients():
    with torch.device("meta"), torch.inference_mode():
        report = flash_ext.patch(build("llama"))
    assert not report.left


def test_fp64_is_handed_back():
    model, eager = build("llama").double(), build("llama").double()
    flash_ext.patch(model, attention=False)
    inputs, _ = batch("llama", "cpu")
    with watch() as calls:
        assert torch.equal(model(**inputs).logits, eager(**inputs).logits)
    assert len(calls.handed_back) == 3


class Gated(nn.Module):
    def __init__(self, activation=functional.silu, dropout=0.0):
        super().__init__()
        self.c, self.a, self.b = nn.Linear(24, 16), nn.Linear(16, 24), nn.Linear(16, 24)
        self.activation, self.dropout = activation, nn.Dropout(dropout)

    def forward(self, x):
        return self.c(self.dropout(self.a(x) * self.activation(self.b(x))))


class Scaler(nn.Module):
    def __init__(self, root=lambda square, eps: (square + eps).sqrt()):
        super().__init__()
        self.weight, self.eps, self.root = nn.Parameter(torch.randn(16)), 1e-6, root

    def forward(self, x):
        return x / self.root(x.square().mean(-1, keepdim=True), self.eps) * self.weight


def test_plain_modules_are_matched_by_behaviour(device):
    layers = [nn.RMSNorm(16), Gated(), Scaler(), Gated(nn.GELU()), Gated(nn.GELU("tanh"))]
    model = nn.Sequential(*layers, nn.RMSNorm(16, elementwise_affine=False)).to(device)
    x = torch.randn(5, 16, device=device)
    expected = model(x)
    report = flash_ext.patch(model)
    assert [entry.detail for entry in report.replaced if entry.part == "mlp"] == [
        "swiglu",
        "geglu",
        "geglu (tanh)",
    ]
    with watch() as calls:
        torch.testing.assert_close(model(x), expected)
    assert calls.row_ops() == (3, 0, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm((4, 16)),
        lambda: nn.GroupNorm(1, 16),
        lambda: nn.RMSNorm((4, 16)),
        lambda: Scaler(lambda square, eps: square.sqrt() + eps),
        lambda: Scaler(lambda square, eps: (square + eps).sqrt().detach()),
        lambda: Gated(functional.relu),
        lambda: Gated(lambda x: functional.silu(x.clamp(max=50))),
        lambda: Gated(dropout=0.1).eval(),
    ],
)
def test_lookalikes_are_left(make):
    report = flash_ext.patch(make(), attention=False)
    assert not report.replaced and len(report.left) == 1


def apply_rope(q, k=None, cos=None, sin=None, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    turned = [x * cos + torch.cat((-x[..., 16:], x[..., :16]), -1) * sin for x in (q, k) if x is not None]
    return turned[0] if k is None else tuple(turned)


class RotatesQueries(nn.Module):
    def forward(self, q, cos, sin):
        return apply_rope(q, cos=cos, sin=sin)


def test_a_rotation_without_keys_keeps_the_memory_order(device):
    layer, q = RotatesQueries(), torch.randn(2, 5, 3, 32, device=device).transpose(1, 2)
    tables = torch.randn(2, 2, 5, 32, device=device)
    expected = layer(q, *tables)
    flash_ext.patch(layer)
    with watch() as calls:
        torch.testing.assert_close(layer(q, *tables), expected, check_stride=True)
    assert calls.row_ops() == (0, 1, 0)


class RotatesBoth(nn.Module):
    def forward(self, q, k, cos, sin):
        return apply_rope(q, k, cos, sin)


@pytest.mark.parametrize("keys", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["bhsd", "bshd"])
def test_queries_and_keys_each_keep_their_memory_order(device, keys):
    layer, q = RotatesBoth(), torch.randn(2, 5, 3, 32, device=device).transpose(1, 2)
    k = torch.empty_permuted(q.shape, keys, device=device).normal_()
    tables = torch.randn(2, 2, 5, 32, device=device)
    expected = layer(q, k, *tables)
    assert flash_ext.patch(layer).replaced
    torch.testing.assert_close(layer(q, k, *tables), expected, check_stride=True)


def test_a_transformers_pipeline():
    pipeline = transformers.pipeline("text-generation", build("llama"), tokenizer=tokenizer(), device="cpu")
    expected = pipeline("3 4 5", max_new_tokens=3, do_sample=False)
    flash_ext.patch(pipeline)
    with watch() as calls:
        assert pipeline("3 4 5", max_new_tokens=3, do_sample=False) == expected
    calls.assert_served()


def test_another_librarys_forward_is_kept():
    first, second = nn.RMSNorm(8), nn.RMSNorm(8)
    first.forward = theirs = lambda x: x
    report = flash_ext.patch(nn.Sequential(first, second), attention=False)
    assert first.forward is theirs and "something else" in report.left[0].detail
    ours = second.forward
    second.forward = hook = lambda x: ours(x)
    report.undo()
    assert second.forward is hook and not calls_of(second, {"x": torch.ones(8)}).counts


def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        flash_ext.patch("gpt2")
    with pytest.raises(TypeError, match="norms must be True or False"):
        flash_ext.patch(nn.Identity(), norms="yes")
