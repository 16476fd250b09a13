"""Int4Linear, quantize_model and load_int4, on plain modules and on those of transformers."""

import copy
import weakref

import pytest
import torch
from support.accuracy import assert_identical, relative_error
from torch import nn

import flash_ext
from flash_ext import Int4Tensor, dequantize_int4, int4_linear, load_int4, quantize_int4, quantize_model
from flash_ext.linear import models as conversion
from flash_ext.nn import Int4Linear


def network(device="cpu"):
    return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 70), nn.GELU(), nn.Linear(70, 8, bias=False)).to(
        device
    )


def quantized(model, *args, **kwargs):
    quantize_model(model, *args, **kwargs)
    return model


def language_model(kind="llama", device="cpu", **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=256, **sizes, **tokens, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def tokens(device="cpu"):
    return torch.randint(1, 96, (2, 12), device=device)


def snapshot(model):
    return [type(module) for module in model.modules()], copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    assert snapshot(model)[0] == before[0]
    torch.testing.assert_close(model.state_dict(), before[1], rtol=0, atol=0)


def with_rounded_weights(model, report):
    """A copy of the original, with the values that `report`'s layers hold by default."""
    model = copy.deepcopy(model)
    for entry in report.replaced:
        weight = model.get_submodule(entry.path).weight.data
        weight = weight.T if entry.class_name == "Conv1D" else weight
        weight.copy_(dequantize_int4(quantize_int4(weight)))
    return model


def test_the_module_is_the_function_and_stores_the_tensor(device):
    weight = quantize_int4(torch.randn(10, 96, device=device).half(), 32, symmetric=False)
    x, bias = torch.randn(3, 96, device=device).half(), torch.randn(10, device=device).half()
    layer = Int4Linear(weight, bias)
    assert_identical("out", layer(x), int4_linear(x, weight, bias))
    assert [name for name, _ in layer.named_parameters()] == ["bias"]
    stored = Int4Tensor.from_state_dict(layer.state_dict())
    assert_identical("values", dequantize_int4(stored), dequantize_int4(weight))
    assert "in_features=96, out_features=10, bias=True, group_size=32, symmetric=False" in repr(layer)


def test_moving_and_casting_keep_every_bit(device):
    layer = Int4Linear(quantize_int4(torch.randn(10, 64) * 1e-6, symmetric=False), torch.randn(10))
    values = dequantize_int4(layer.quantized)
    layer.to(device, torch.bfloat16).type(torch.float32).half()
    assert (layer.weight.dtype, layer.bias.dtype, layer.weight.device.type) == (
        torch.half,
        torch.half,
        device,
    )
    assert layer(torch.ones(64, device=device).half()).dtype == torch.float16
    assert_identical("values", dequantize_int4(layer.cpu().quantized), values)


WRITES = {
    "in_place": lambda layer: layer.weight.add_(1),
    "through_data": lambda layer: layer.weight.data.mul_(2),
    "data": lambda layer: setattr(layer.weight, "data", torch.ones(4, 32)),
    "item": lambda layer: layer.weight.__setitem__(0, 1),
    "out": lambda layer: torch.neg(torch.ones(4, 32), out=layer.weight),
    "init": lambda layer: layer.reset_parameters(),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_weight_can_be_read_but_not_written(write):
    layer = Int4Linear(quantize_int4(torch.randn(4, 32)))
    assert_identical("values", layer.weight.T * 1, dequantize_int4(layer.quantized).T)
    with pytest.raises(RuntimeError, match="cannot be written to"):
        WRITES[write](layer)


@pytest.mark.parametrize("training", [True, False])
def test_a_parent_that_reads_the_weights_itself_still_runs(device, training):
    original = nn.TransformerEncoderLayer(64, 2, 96, 0.0, batch_first=True).to(device).train(training)
    model, x = copy.deepcopy(original), torch.randn(2, 5, 64, device=device)
    report = quantize_model(model)
    assert [entry.path for entry in report.replaced] == ["linear1", "linear2"]
    with torch.no_grad():
        torch.testing.assert_close(model(x), with_rounded_weights(original, report)(x))


def test_the_originals_are_freed_and_undo_brings_back_the_rounded_values(device):
    model, x = network(device), torch.randn(3, 128, device=device)
    original, watched = copy.deepcopy(model), weakref.ref(model[1].weight)
    report = quantize_model(model)
    assert watched() is None
    assert "2 x Linear: int4_linear, symmetric in groups of 128" in repr(report)
    expected = with_rounded_weights(original, report)
    torch.testing.assert_close(model(x), expected(x))
    report.undo()
    assert_unchanged(model, snapshot(expected))
    assert model[1].weight.requires_grad and not list(model.buffers())


def test_what_is_left_and_why():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    names = ("tied", "wrapped", "fp64", "normed", "shared", "not_skipped")
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    model.update({"subclass": Doubled(8, 8), "skipped": network(), "embedding": nn.Embedding(8, 8)})
    model["again"], model["tied"].weight = model["shared"], model["embedding"].weight
    model["wrapped"].forward = torch.neg
    model["fp64"].double()
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model["normed"])
    report = quantize_model(model, skip=["skipped"])
    assert [entry.path for entry in report.replaced] == ["shared", "not_skipped"]
    assert {entry.path: entry.detail for entry in report.left} == {
        "tied": "its weight is tied to another module's",
        "wrapped": "its forward has been replaced",
        "fp64": "its weight is in torch.float64",
        "normed": "its weight is not a plain parameter",
        "subclass": "it is a subclass of Linear",
        "skipped.1": "it is named in skip",
        "skipped.3": "it is named in skip",
    }
    assert not quantize_model(model["again"]).replaced


def test_a_failure_changes_nothing(monkeypatch):
    def run_out_of_memory_on_the_last(x, *args, **kwargs):
        if x.shape == (8, 70):
            raise torch.OutOfMemoryError
        return quantize_int4(x, *args, **kwargs)

    model = network()
    before = snapshot(model)
    with pytest.raises(ValueError, match="group_size must be"):
        quantize_model(model, 48)
    with pytest.raises(ValueError, match="skip has 'head', which names no"):
        quantize_model(model, skip="head")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not str"):
        quantize_model("gpt2")
    monkeypatch.setattr(conversion, "quantize_int4", run_out_of_memory_on_the_last)
    with pytest.raises(torch.OutOfMemoryError):
        quantize_model(model)
    assert_unchanged(model, before)


def test_copies_and_pickles(device, tmp_path):
    model, x = quantized(network(device)), torch.randn(3, 128, device=device)
    torch.save(model, tmp_path / "model.pt")
    for twin in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        twin.load_state_dict(model.state_dict())
        assert_identical("out", twin(x), model(x))


@pytest.mark.parametrize("format_before", [(128, True), (32, False)], ids=["same_format", "other_format"])
def test_safetensors_and_load_state_dict(device, tmp_path, format_before):
    safetensors = pytest.importorskip("safetensors.torch")
    saved = quantized(network(device))
    safetensors.save_file(saved.state_dict(), tmp_path / "model.safetensors")
    model = quantized(network(device), format_before[0], symmetric=format_before[1])
    model.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert_unchanged(model, snapshot(saved))


@pytest.mark.parametrize("start", ["ordinary", "quantized", "meta"])
def test_load_int4_keeps_ties_and_quantizes_what_the_state_has(device, tmp_path, start):
    safetensors = pytest.importorskip("safetensors.torch")
    saved = quantized(language_model(device=device, tie_word_embeddings=True), 64, skip=["down_proj"])
    saved.save_pretrained(tmp_path)
    if start == "meta":
        with pytest.importorskip("accelerate").init_empty_weights():
            model = type(saved)(saved.config)
        model.tie_weights()
    else:
        model = language_model(device=device, tie_word_embeddings=True)
    if start == "quantized":
        quantize_model(model, skip=["mlp"])
    report = load_int4(model, safetensors.load_file(tmp_path / "model.safetensors"))
    assert (len(report.replaced), len(report.left)) == (12, 3)
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.requires_grad
    ids = tokens(device)
    assert_identical("logits", model.to(device).eval()(ids).logits, saved(ids).logits)


BAD_STATES = {
    "missing": (lambda state: state.pop("1.bias"), r"lacks 1\.bias"),
    "unexpected": (lambda state: state.update(extra=torch.ones(1)), "has extra, for which"),
    "shape": (lambda state: state.update({"1.bias": torch.ones(3)}), r"1\.bias must be a tensor of shape"),
    "no_scale": (lambda state: state.pop("3.scale"), r"weight of 3: .*'3\.scale'"),
    "other_layer": (
        lambda state: state.update(quantize_int4(torch.ones(8, 72)).state_dict("3.")),
        r"weight of 3: it has shape \(8, 72\), and the layer \(8, 70\)",
    ),
}


@pytest.mark.parametrize("fault", BAD_STATES)
def test_a_failed_load_changes_nothing(fault):
    spoil, message = BAD_STATES[fault]
    state, model = quantized(network()).state_dict(), network()
    state["0.bias"] += 1
    spoil(state)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        load_int4(model, state)
    assert_unchanged(model, before)


def test_load_state_dict_passes_over_no_weight():
    model = quantized(network(), skip=["3"])
    before = snapshot(model)
    with pytest.raises(ValueError, match="an ordinary weight for 1"):
        model.load_state_dict(network().state_dict(), strict=False)
    with pytest.raises(ValueError, match="an INT4 weight for 3, which is not quantized"):
        model.load_state_dict(quantized(network()).state_dict(), strict=False)
    assert_unchanged(model, before)


def compressed(model, **weights):
    """The state that compressed-tensors stores for the model, and the model's weights by its arithmetic."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = quantization.QuantizationArgs(**{"num_bits": 4, "symmetric": True, **weights})
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    model, rounded = copy.deepcopy(model), copy.deepcopy(model)
    quantization.apply_quantization_config(model, config, show_progress=False)
    for path, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            layer.weight_scale.data.copy_(scale)
            values = quantization.fake_quantize(layer.weight.data, scale, zero, arguments)
            rounded.get_submodule(path).weight.data.copy_(values)
    ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized").compress_model(model)
    return dict(model.state_dict()), rounded


@pytest.mark.parametrize("load", [load_int4, lambda model, state: quantized(model).load_state_dict(state)])
@pytest.mark.parametrize(
    "weights",
    [{"group_size": 32}, {"group_size": 128}, {"strategy": "channel"}, {"strategy": "tensor"}],
    ids=str,
)
def test_a_checkpoint_of_compressed_tensors_loads(device, load, weights):
    state, expected = compressed(language_model(), **weights)
    model, ids = language_model(device=device), tokens(device)
    load(model, state)
    assert_identical("logits", model(ids).logits, expected.to(device)(ids).logits)


@pytest.mark.parametrize("group_size", [96, 256])
def test_groups_that_are_multiples_of_ours_load(group_size):
    state, expected = compressed(nn.Sequential(nn.Linear(768, 8)), group_size=group_size)
    model = nn.Sequential(nn.Linear(768, 8))
    load_int4(model, state)
    assert_identical("values", dequantize_int4(model[0].quantized), expected[0].weight)


LAST = "model.layers.1.mlp.down_proj."
UNREPRESENTABLE = {
    "asymmetric": ({"symmetric": False}, {}, "weight_zero_point"),
    "8_bits": ({"num_bits": 8}, {}, "other than 4 bits"),
    "groups_of_16": ({"group_size": 16}, {}, "groups of 16"),
    "reordered": ({}, {"weight_g_idx": torch.arange(256) % 2}, "weight_g_idx"),
    "activations": ({}, {"input_scale": torch.ones(1)}, "input_scale"),
    "blocks": ({}, {"weight_scale": torch.ones(2, 2)}, "scales in blocks"),
    "fp4": ({}, {"weight_packed": torch.ones(128, 128, dtype=torch.uint8)}, "torch.uint8"),
}


@pytest.mark.parametrize("load", [load_int4, nn.Module.load_state_dict])
@pytest.mark.parametrize("feature", UNREPRESENTABLE)
def test_what_cannot_be_represented_is_refused_by_name(load, feature):
    weights, changes, named = UNREPRESENTABLE[feature]
    state, _ = compressed(language_model(), **{"group_size": 128, **weights})
    model = quantized(language_model())
    before = snapshot(model)
    with pytest.raises(
        ValueError, match=rf"weight of model\.layers\.\d\..*_proj: .*cannot represent.*{named}"
    ):
        load(model, state | {LAST + name: value for name, value in changes.items()})
    assert_unchanged(model, before)


@pytest.mark.parametrize(("kind", "layers"), [("llama", 14), ("gpt2", 8)])
def test_a_language_model_generates_as_with_its_rounded_weights(device, kind, layers):
    original = language_model(kind, device)
    model, ids = copy.deepcopy(original), tokens(device)
    report = quantize_model(model)
    assert (len(report.replaced), [entry.path for entry in report.left]) == (layers, ["lm_head"])
    expected = with_rounded_weights(original, report)
    assert_identical("tokens", *(each.generate(ids, max_new_tokens=5) for each in (model, expected)))
    report.undo()
    assert_unchanged(model, snapshot(expected))


@pytest.mark.parametrize("patch_first", [True, False])
def test_with_patch_in_half_precision(device, patch_first):
    original = language_model(device=device)
    model, ids = copy.deepcopy(original), tokens(device)
    if patch_first:
        flash_ext.patch(model, attention=False)
    exact = with_rounded_weights(original, quantize_model(model))
    if not patch_first:
        flash_ext.patch(model, attention=False)
    logits = exact(ids).logits.double()
    assert relative_error(model.half()(ids).logits, logits) < 2 * relative_error(
        exact.half()(ids).logits, logits
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_to_one_graph(device, backend):
    torch.compiler.reset()
    model, x = quantized(network(device)[1:]).half(), torch.randn(3, 128, device=device)

    def run(x):
        return model[0](x.to(model[0].weight.dtype))

    assert_identical("out", torch.compile(run, fullgraph=True, backend=backend)(x), run(x))


def test_an_exported_model_takes_other_rows(device):
    model = quantized(network(device)).half()
    example, x = (torch.randn(rows, 128, device=device).half() for rows in (5, 300))
    exported = torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert_identical("out", exported.module()(x), model(x))


@pytest.mark.parametrize("adapt_first", [True, False])
@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_trains_as_on_the_rounded_weights_and_merges_after_undo(device, adapt_first, use_dora):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules="all-linear", use_dora=use_dora)
        )

    def losses(model):
        optimizer, seen = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.5), []
        for _ in range(4):
            seen.append(model(ids, labels=ids).loss)
            seen[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(seen).detach()

    model, ids = language_model(device=device), tokens(device)
    model = adapted(model) if adapt_first else model
    report = quantize_model(model)
    assert len(report.replaced) == 14
    expected = copy.deepcopy(model)
    for layer in [each for each in expected.modules() if isinstance(each, Int4Linear)]:
        conversion._restore(layer, nn.Linear, False)
    model, expected = (each if adapt_first else adapted(each) for each in (model, expected))
    seen = losses(model)
    assert seen[-1] < seen[0] - 0.05
    torch.testing.assert_close(seen, losses(expected))

    logits = model(ids).logits
    with pytest.raises(RuntimeError, match=r"first call undo\(\)"):
        model.merge_and_unload()
    report.undo()
    torch.testing.assert_close(model.merge_and_unload()(ids).logits, logits)
