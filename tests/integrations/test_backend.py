"""attn_implementation="fext" against eager attention."""

import pytest
import torch
import transformers

import flash_ext

from .harness import assert_close, assert_matches, place, watch, widened
from .models import ALL, DECODERS, LENGTH, SEQ2SEQ, WINDOW, batch, build

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pair(name, device, **changes):
    return place(build(name, "fext", **changes), device), place(build(name, **changes), device)


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", ALL)
def test_logits_and_gradients(device, name, padding):
    calls = assert_matches(*pair(name, device), *batch(name, device, padding))
    calls.assert_served()
    assert calls.counts["attn_bwd"] == len(calls.attention)
    assert all(options.mask is None for options in calls.attention)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bert"])
def test_holes_in_the_padding(device, name):
    calls = assert_matches(*pair(name, device), *batch(name, device, "holes"))
    calls.assert_served()
    assert all(options.mask.shape == (3, 1, 1, LENGTH) for options in calls.attention)


@pytest.mark.parametrize("padding", [None, "all ones"])
@pytest.mark.parametrize(
    ("name", "windows"),
    [
        ("llama", {(-1, 0)}),
        ("gemma3_text", {(WINDOW - 1, 0), (-1, 0)}),
        ("bert", {(-1, -1)}),
        ("modernbert", {(3, 3), (-1, -1)}),
    ],
)
def test_a_plain_mask_is_only_a_window(device, name, windows, padding):
    calls = assert_matches(*pair(name, device), *batch(name, device, padding))
    calls.assert_served()
    assert {(options.window_left, options.window_right) for options in calls.attention} == windows
    assert all(options.key_range is options.mask is options.bias is None for options in calls.attention)


@pytest.mark.parametrize("padding", ["all ones", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS + SEQ2SEQ)
def test_generation(device, name, cache, padding):
    model, eager = pair(name, device)
    inputs, _ = batch(name, device, padding)
    inputs.pop("decoder_input_ids", None)
    steps, script = 4, inputs["input_ids"][0].tolist()

    def logits(model):
        """The tokens are dictated, so that a near tie cannot send the two models different ways."""
        output = model.generate(
            **inputs,
            max_new_tokens=steps,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) % LENGTH]],
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert len(output.logits) == steps
        return torch.stack(output.logits).to(model.dtype)

    with watch() as calls:
        actual = logits(model)
    assert_close("logits", actual, logits(widened(eager)), logits(eager))
    calls.assert_served()


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("name", ["llama4_text", "doge"])
def test_chunks_and_a_model_that_edits_its_mask(device, name, padding):
    assert_matches(*pair(name, device), *batch(name, device, padding)).assert_served()


def test_image_tokens_see_each_other(device):
    def gemma3(backend):
        vision = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = transformers.Gemma3Config(
            text_config=build("gemma3_text").config.to_dict(),
            vision_config=vision | {"image_size": 8, "patch_size": 4},
            mm_tokens_per_image=4,
            image_token_index=1,
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=backend)
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
        return place(model.eval(), device)

    inputs, real = batch("gemma3_text", device)
    inputs["input_ids"][:, 4:8] = 1
    inputs["token_type_ids"] = (inputs["input_ids"] == 1).long()
    inputs["pixel_values"] = torch.randn(3, 3, 8, 8, device=device)
    calls = assert_matches(gemma3("flash_ext"), gemma3("eager"), inputs, real)
    calls.assert_served()


@pytest.mark.parametrize("additive", [False, True])
def test_the_callers_own_mask(device, additive):
    model, eager = pair("llama", device)
    inputs, real = batch("llama", device)
    visible = ((torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)).to(device)

    def bias(dtype):
        return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)

    ours = inputs | {"attention_mask": bias(model.dtype) if additive else visible}
    calls = assert_matches(
        model, eager, ours, real, lambda m: m(**inputs, attention_mask=bias(m.dtype)).logits
    )
    calls.assert_served()


def test_autocast_with_fp32_weights(device):
    model, eager = build("llama", "fext").to(device), build("llama").to(device)
    inputs, _ = batch("llama", device)
    with torch.autocast(device, torch.float16), watch() as calls:
        actual, yardstick = model(**inputs).logits, eager(**inputs).logits
    assert_close("logits", actual, eager(**inputs).logits, yardstick)
    calls.assert_served()


def test_dropout_acts_in_training_only(device):
    model = place(build("llama", "fext", attention_dropout=0.5), device)
    inputs, _ = batch("llama", device)
    assert torch.equal(model(**inputs).logits, model(**inputs).logits)
    with watch() as calls:
        assert not torch.equal(model.train()(**inputs).logits, model(**inputs).logits)
    calls.assert_served()


def test_a_pretrained_model_generates_the_same_text(device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"{PRETRAINED} cannot be fetched: {str(error).splitlines()[0]}")
    place(model, device)
    inputs = tokenizer("The days of the week are Monday, Tuesday,", return_tensors="pt").to(device)

    def text():
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=8, do_sample=False)[0])

    expected = text()
    report = flash_ext.patch(model)
    assert not report.left, report
    with watch() as calls:
        assert text() == expected
    assert "Wednesday" in expected
    calls.assert_served()
    assert calls.counts["rms_norm"] and calls.counts["rope"] and calls.counts["glu"], calls.counts
