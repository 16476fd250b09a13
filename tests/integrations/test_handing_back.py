"""What our backend cannot serve goes to what served it before, and transformers' switches keep working."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import flash_ext
from flash_ext.attention import limits

from .harness import assert_matches, place, watch
from .models import ALL, LENGTH, batch, build, shrunk

SPARSE = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa")


def patched(stock):
    """Only attention is replaced, so what is handed back is stock's to the bit."""
    model = copy.deepcopy(stock)
    return model, flash_ext.patch(model, norms=False, rope=False, mlp=False)


def run_python(program, *arguments, **environment):
    command, beside_package = [sys.executable, "-c", program, *arguments], Path(flash_ext.__file__).parents[1]
    done = subprocess.run(
        command, cwd=beside_package, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("padding", [None, "left", "holes"])
@pytest.mark.parametrize("name", ALL)
def test_a_backend_that_was_asked_for_by_name(cuda_limits, name, padding):
    calls = assert_matches(build(name, "fext"), build(name), *batch(name, "cpu", padding))
    assert not calls.attention
    assert len(calls.handed_back) == 1 and "only fp16 and bf16" in calls.handed_back[0]


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "mistral", "bert", "bart"])
def test_the_previous_backend_gets_its_own_mask(cuda_limits, name, backend, padding):
    stock, (inputs, _) = build(name, backend), batch(name, "cpu", padding)
    assert torch.equal(patched(stock)[0](**inputs).logits, stock(**inputs).logits)


def test_flash_attention_gets_its_own_mask_and_name(cuda_limits, monkeypatch):
    seen = []

    def flash_attention(query, key, value, mask, attn_implementation, **kwargs):
        seen.append((mask.tolist(), attn_implementation))
        return query

    monkeypatch.setattr("transformers.integrations.flash_attention._flash_attention_forward", flash_attention)
    stock, (inputs, real) = build("llama"), batch("llama", "cpu", "left")
    stock.config._attn_implementation = "flash_attention_2"
    patched(stock)[0](**inputs)
    assert seen == 2 * [(real.tolist(), "flash_attention_2")]


def test_arguments_that_only_eager_understands():
    stock, (inputs, _) = build("llama"), batch("llama", "cpu")
    for layer in stock.model.layers:
        layer.self_attn.scaling = torch.rand(4, 1, 1)  # one for each head
    with pytest.warns(UserWarning, match="does not take these arguments"):
        assert torch.equal(patched(stock)[0](**inputs).logits, stock(**inputs).logits)


def test_a_static_cache_is_handed_back(cuda_limits):
    stock, (inputs, _) = build("mistral", "sdpa"), batch("mistral", "cpu", "left")
    options = {"cache_implementation": "static", "max_new_tokens": 3, "output_logits": True}
    ours, theirs = (
        model.generate(**inputs, **options, return_dict_in_generate=True).logits
        for model in (patched(stock)[0], stock)
    )
    assert torch.equal(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_handing_back_compiles_as_one_graph_and_still_warns(cuda_limits, name):
    model = build(name, "fext")
    model.set_experts_implementation("batched_mm" if name == "gpt_oss" else "eager")
    inputs, real = batch(name, "cpu", "left")
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="hands attention back"):
        actual = torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits
    torch.testing.assert_close(actual[real], build(name)(**inputs).logits[real])


def test_a_large_head_dim(device):
    model, eager = (place(build("llama", backend, head_dim=520), device) for backend in ("fext", "eager"))
    calls = assert_matches(model, eager, *batch("llama", device))
    assert calls.handed_back == ["the head dim is above 512."]


def test_a_kernel_that_is_left_out_of_the_build(monkeypatch):
    monkeypatch.setattr(limits, "_for_device", lambda *_: "that kernel was left out of this build")
    stock, (inputs, _) = build("llama", "sdpa"), batch("llama", "cpu", "left")
    model, report = patched(stock)
    assert not report.replaced and str(report).count("2 x LlamaAttention: that kernel was left out") == 1
    with watch() as calls:
        assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    assert len(calls.handed_back) == 1


BF16_ON_TURING = """
import copy, warnings, torch, transformers, flash_ext
config = transformers.LlamaConfig(
    vocab_size=8, hidden_size=128, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
)
stock = transformers.LlamaModel(config).to("cuda", torch.bfloat16)
model, ids = copy.deepcopy(stock), torch.tensor([[1, 2, 3]], device="cuda")
assert not flash_ext.patch(model, norms=False, rope=False, mlp=False).replaced
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert torch.equal(model(ids)[0], stock(ids)[0])
assert sum("hands attention back" in str(warning.message) for warning in caught) == 1
"""


def test_bf16_on_turing(cuda):
    run_python(BF16_ON_TURING, FLASH_EXT_FORCE_ARCH="75")


@pytest.mark.parametrize("padding", [None, "left"])
def test_torch_func(device, padding):
    stock, (inputs, _) = place(build("llama", "eager"), device), batch("llama", device, padding)

    def gradients(model):
        def logits(weights):
            return torch.func.functional_call(model, weights, (), inputs).logits

        weights = dict(model.named_parameters())
        out, pull_back = torch.func.vjp(logits, weights)
        return torch.func.grad(lambda w: logits(w).float().square().mean())(weights), pull_back(out / 64)

    with pytest.warns(UserWarning, match=r"torch\.func"):
        torch.testing.assert_close(gradients(patched(stock)[0]), gradients(stock))


def test_a_function_mode_sees_the_calls_that_stock_makes():
    class Silence(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            return out * 0 if function is torch.nn.functional.scaled_dot_product_attention else out

    stock, (inputs, _) = build("llama", "sdpa"), batch("llama", "cpu")
    model, _ = patched(stock)
    with Silence():
        assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    with torch.device("cpu"), watch() as calls:
        model(**inputs)
    calls.assert_served()


def test_choosing_the_math_kernel_allows_a_second_derivative():
    stock, (inputs, _) = build("llama", "sdpa"), batch("llama", "cpu")

    def second_derivative(model):
        weight = model.model.layers[0].self_attn.q_proj.weight
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(model(**inputs).logits.square().mean(), weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), weight)[0]

    assert torch.equal(second_derivative(patched(stock)[0]), second_derivative(stock))


def test_one_query_is_broadcast_over_a_batch_of_keys(device):
    eager = place(build("bart"), device)
    states, memory = torch.randn(1, 5, 64, device=device), torch.randn(3, LENGTH, 64, device=device)

    def forward(model):
        layer = model.model.decoder.layers[0].encoder_attn
        eager_attention = sys.modules[type(layer).__module__].eager_attention_forward
        attend = transformers.AttentionInterface().get_interface(
            model.config._attn_implementation, eager_attention
        )
        q, k = (
            layer.q_proj(x.to(model.dtype)).unflatten(2, (4, 16)).transpose(1, 2) for x in (states, memory)
        )
        return attend(layer, q, k, k, None, scaling=0.25)[0]

    assert_matches(patched(eager)[0], eager, forward=forward).assert_served()


def test_a_bool_mask_means_to_eager_what_it_meant_before():
    stock, (inputs, _) = build("llama"), batch("llama", "cpu")
    inputs["attention_mask"] = torch.rand(3, 1, LENGTH, LENGTH) < 0.5
    assert torch.equal(patched(stock)[0](**inputs).logits, stock(**inputs).logits)


def test_a_model_that_only_has_eager_attention_ignores_its_causal_flag():
    stock, inputs = shrunk("bridgetower")
    with watch() as calls:
        actual = patched(stock)[0](**inputs).image_features
    calls.assert_served()
    torch.testing.assert_close(actual, stock(**inputs).image_features, rtol=1e-4, atol=1e-4)


def test_an_eager_attention_with_a_formula_of_its_own_is_left(monkeypatch):
    def sigmoid_attention(module, query, key, value, attention_mask, scaling, **kwargs):
        return ((scaling * query @ key.mT).sigmoid() @ value).transpose(1, 2), None

    stock, _ = shrunk("splinter")
    monkeypatch.setattr(sys.modules[type(stock).__module__], "eager_attention_forward", sigmoid_attention)
    model, report = patched(stock)
    assert "an eager attention of its own" in str(report) and model.config._attn_implementation == "eager"


def test_the_users_own_backend_is_left(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "mine", lambda *_, **__: None)
    model, report = patched(build("llama", "mine"))
    assert not report.replaced and model.config._attn_implementation == "mine"


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_attention_is_left(name):
    stock, inputs = shrunk(name)
    model, report = patched(stock)
    assert not report.replaced and "its attention is sparse" in str(report)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    with pytest.warns(UserWarning, match="its attention is sparse"):
        by_name = type(stock)._from_config(copy.deepcopy(stock.config), attn_implementation="fext").eval()
    by_name.load_state_dict(stock.state_dict())
    assert torch.equal(by_name(**inputs).logits, stock(**inputs).logits)


def test_the_report_names_the_layers_that_run_on_our_kernels(monkeypatch):
    stock, inputs = shrunk("gemma4_text")  # Its global layers have heads of 512, and the others of 256.
    monkeypatch.setattr("flash_ext.integrations.attention.MAX_HEAD_DIM", 256)
    model, report = patched(stock)
    assert [entry.detail for entry in report.left] == ["the head dim is above 256"]
    with watch() as calls:
        model(**inputs)
    assert len(calls.attention) == len(report.replaced) == 1
    assert model.get_submodule(report.replaced[0].path).head_dim == 256


def assert_same_weights(ours, stock):
    assert len(stock.attentions) == 2
    torch.testing.assert_close(ours.attentions, stock.attentions, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_output_attentions_at_the_call(name):
    stock, (inputs, _) = build(name), batch(name, "cpu", "left")
    model, _ = patched(stock)
    assert_same_weights(model(**inputs, output_attentions=True), stock(**inputs, output_attentions=True))
    with watch() as calls:
        model(**inputs)
    calls.assert_served()


@pytest.mark.parametrize("name", ["gpt2", "opt", "falcon", "siglip_vision_model"])
def test_output_attentions_in_layers_that_do_not_pass_it_on(name):
    stock, inputs = shrunk(name)
    stock.set_attn_implementation("eager")
    inputs["output_attentions"] = True
    assert_same_weights(patched(stock)[0](**inputs), stock(**inputs))


def test_a_checkpoint_recomputes_the_attention_that_gave_weights():
    stock, inputs = shrunk("gpt2")
    stock.set_attn_implementation("eager")

    def gradient(model):
        model.train().gradient_checkpointing_enable()
        torch.manual_seed(0)
        model(**inputs, output_attentions=True).attentions[1].square().sum().backward()
        return model.transformer.wpe.weight.grad

    assert torch.equal(gradient(patched(stock)[0]), gradient(stock))


@pytest.mark.parametrize("when", ["before", "after"])
def test_output_attentions_in_the_config(when, tmp_path):
    stock, (inputs, _) = build("llama"), batch("llama", "cpu", "left")
    stock.config.output_attentions = when == "before"
    model, report = patched(stock)
    assert bool(report.replaced) == (when == "after")
    stock.config.output_attentions = model.config.output_attentions = True
    assert_same_weights(model(**inputs), stock(**inputs))
    model.save_pretrained(tmp_path)
    assert "fext" not in (tmp_path / "config.json").read_text()


def test_the_saved_config_is_stocks(tmp_path):
    stock = build("llama", "sdpa")
    for name, model in (("stock", stock), ("ours", patched(stock)[0])):
        model.save_pretrained(tmp_path / name)
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "stock/config.json").read_text()


LOAD = """
import sys, torch
model, ids, expected = torch.load(sys.argv[1], weights_only=False)
assert model.config._attn_implementation == "fext"
assert torch.equal(model(ids).logits, expected)
model.set_attn_implementation("eager")
assert model.config._attn_implementation == "eager"
"""


@pytest.mark.parametrize("by_name", [False, True])
def test_a_whole_model_loads_in_a_new_process(by_name, tmp_path):
    model = build("llama", "flash_ext") if by_name else patched(build("llama", "sdpa"))[0]
    ids = batch("llama", "cpu")[0]["input_ids"]
    torch.save((model, ids, model(ids).logits), tmp_path / "model.pt")
    run_python(LOAD, tmp_path / "model.pt")


def test_a_copy_switches_by_itself_and_del_frees_the_model():
    model, _ = patched(build("llama", "sdpa"))
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    assert (model.config._attn_implementation, twin.config._attn_implementation) == ("fext", "eager")
    weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_switching_away_and_back():
    stock, (inputs, _) = build("llama", "sdpa"), batch("llama", "cpu", "left")
    model, report = patched(stock)
    model.set_attn_implementation("sdpa")
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    model.set_attn_implementation("fext")
    with watch() as calls:
        model(**inputs)
    calls.assert_served()
    model.set_attn_implementation("eager")
    report.undo()
    assert model.config._attn_implementation == "eager"
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys() and not ours._forward_pre_hooks


PATCH_ALONE = """
import transformers, flash_ext
classes = transformers.PreTrainedModel, transformers.PreTrainedConfig
sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1)
text = dict(vocab_size=8, vocab_size_per_layer_input=8, **sizes)
audio = dict(hidden_size=32, num_hidden_layers=1, output_proj_dims=8)
model = transformers.Gemma4Model(transformers.Gemma4Config(text_config=text, audio_config=audio))
before = [dict(vars(cls)) for cls in classes]
flash_ext.patch(model)
assert [dict(vars(cls)) for cls in classes] == before
for name in ("eager", "fext"):
    model.set_attn_implementation(name)
assert model.language_model.config._attn_implementation == "fext"
assert model.audio_tower.config._attn_implementation == "eager"
"""


def test_patch_changes_no_class_and_a_tower_stays_left_when_switching_back():
    run_python(PATCH_ALONE)
