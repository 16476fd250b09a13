"""Int4Cache: what it stores, attention over that, and what generation asks of a cache."""

import copy
import itertools

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import flash_ext
from flash_ext.integrations.transformers import Int4Cache
from flash_ext.integrations.transformers.int4_cache import attention

from .harness import assert_close, place, watch, widened
from .models import DECODERS, VOCAB, build
from .models import batch as short_batch

LENGTH, WINDOW = 300, 150
STEPS = (0, 5, 200, 201, 202, 230, 299, LENGTH)
PADDINGS = {"none": slice(0), "left": slice(126), "holes": slice(40, 90)}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def small_spans(monkeypatch):
    monkeypatch.setattr(attention, "SPAN_BYTES", {"cpu": 0, "cuda": 0})


def patched(name, device, backend="eager", **changes):
    if name in ("mistral", "gemma2", "gemma3_text", "gpt_oss"):
        changes = {"sliding_window": WINDOW, **changes}
    eager = place(build(name, backend, **changes), device)
    model = copy.deepcopy(eager)
    flash_ext.patch(model)
    return model, eager


def batch(device, padding="none"):
    ids = torch.randint(3, VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(1)).to(device)
    real = torch.ones_like(ids)
    real[1, PADDINGS[padding]] = 0
    return ids, real


def plain_copy(cache, config, dtype):
    """transformers' own cache, with the values that `cache` stands for."""
    plain = transformers.DynamicCache(config=config)
    for layer, source in zip(plain.layers, cache.layers, strict=True):
        if length := source.get_seq_length():
            forgotten = (0, 0, length - source.keys.shape[2], 0)
            layer.update(
                *(torch.nn.functional.pad(x, forgotten).to(dtype) for x in (source.keys, source.values))
            )
    return plain


def assert_steps_match(model, eager, ids, real):
    cache, exact_model = Int4Cache(model.config), widened(eager)
    for start, stop in itertools.pairwise(STEPS):
        inputs = {"input_ids": ids[:, start:stop], "attention_mask": real[:, :stop]}
        exact, yardstick = (
            each(**inputs, past_key_values=plain_copy(cache, each.config, each.dtype)).logits
            for each in (exact_model, eager)
        )
        logits, kept = model(**inputs, past_key_values=cache).logits, real[:, start:stop].bool()
        assert_close(f"logits from {start}", logits[kept], exact[kept], yardstick[kept])


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", DECODERS)
def test_each_step_is_attention_over_the_stored_values(device, name, padding):
    with watch() as calls:
        assert_steps_match(*patched(name, device), *batch(device, padding))
    calls.assert_served()
    if name != "deepseek_v3":  # It makes its keys from the cache.
        assert calls.counts["merge_attn"] and (calls.counts["attn_int4_cache"] or padding == "holes")


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_in_one_span_and_under_inference_mode(device, name):
    with torch.inference_mode(), watch() as calls:
        assert_steps_match(*patched(name, device), *batch(device, "left"))
    assert not calls.counts["merge_attn"]


def test_a_call_that_is_handed_back(device):
    with sdpa_kernel(SDPBackend.MATH), watch() as calls:
        assert_steps_match(*patched("llama", device, "sdpa"), *batch(device, "left"))
    assert calls.handed_back and not calls.attention


def filled(k, v, step=None, name="llama", **changes):
    cache = Int4Cache(build(name, "fext", num_hidden_layers=1, **changes).config)
    for part in zip(*(x.split(step or k.shape[2], 2) for x in (k, v)), strict=True):
        cache.update(*part, 0)
    return cache


def draw(device, length, dim=64, dtype=torch.float16):
    return torch.randn(2, 2, 2, length, dim, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@pytest.mark.parametrize("dim", [20, 64, 256])
def test_what_is_stored(device, dim):
    k, v = draw(device, LENGTH, dim)
    layer, by_token = (filled(k, v, step).layers[0] for step in (None, 1))
    assert torch.equal(layer.keys, by_token.keys) and torch.equal(layer.values, by_token.values)

    def rounded(x, group):
        return flash_ext.dequantize_int4(flash_ext.quantize_int4(x, group, symmetric=False))

    for stored, x, old in ((layer.keys, k, rounded(k.mT, 64).mT), (layer.values, v, rounded(v, None))):
        assert torch.equal(stored, torch.cat((x[:, :, :4], old[:, :, 4:256], x[:, :, 256:]), 2))


@pytest.mark.parametrize("padding", [1, 62, 126, 250])
def test_the_first_tokens_after_the_padding_stay_exact(device, padding):
    (model, _), (ids, real) = patched("llama", device), batch(device)
    real[1, :padding] = 0
    cache, plain = Int4Cache(model.config), transformers.DynamicCache()
    for (start, stop), each in itertools.product(itertools.pairwise((0, 100, 170, LENGTH)), (cache, plain)):
        model(ids[:, start:stop], attention_mask=real[:, :stop], past_key_values=each)
    for side in ("keys", "values"):
        is_exact = (
            (getattr(cache.layers[0], side) == getattr(plain.layers[0], side))[:, :, :256].all(3).all(1)
        )
        assert is_exact.nonzero().tolist() == [[row, row * padding + i] for row in (0, 1) for i in range(4)]


@pytest.mark.parametrize("length", [4096, 4127])  # The second ends inside a block.
@pytest.mark.parametrize("dim", [64, 128])
def test_it_is_over_three_times_smaller(device, length, dim):
    k, v = draw(device, length, dim)
    cache = filled(k, v)
    assert 3.2 < (k.nbytes + v.nbytes) / cache.nbytes < 4
    parts = cache.layers[0].tokens.cache._stored()[:3]
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in parts)


def test_a_model_may_unpack_only_its_keys():
    layer = filled(*draw("cpu", LENGTH, dtype=torch.float32)).layers[0]
    module, q = build("llama", "fext").model.layers[0].self_attn, torch.randn(2, 4, 1, 64)
    with watch() as calls:
        out, _ = transformers.AttentionInterface()["fext"](module, q, 2 * layer.keys, layer.values)
    calls.assert_served()
    torch.testing.assert_close(out.transpose(1, 2), attend(q, 2 * layer.keys, layer.values))


def attend(q, k, v):
    return flash_ext.attn_fwd(q, k.clone(), v.clone(), layout="bhsd").float()


def test_a_huge_bias_that_turns_with_the_position_costs_nothing(device):
    """As in Qwen2.5: before their rotation, the slowest channels of the keys lie far from 0."""
    k, v = draw(device, 32768)[:, :1, :1]
    angles = torch.arange(32768, device=device)[:, None] * 1e6 ** -(torch.arange(24, 32, device=device) / 32)
    bias = torch.nn.functional.pad(100 * torch.cat((angles.cos(), angles.sin()), 1), (48, 0))
    errors = []
    for keys in (k, (k + bias).half()):
        errors.append((filled(keys, v).layers[0].keys - keys).float().square().mean((0, 1, 2)).max())
    assert errors[1] < 1.2 * errors[0] < 0.012


@pytest.mark.parametrize("place", [5, 1000, 20001])
def test_one_relevant_key_far_back_is_found(device, place):
    k, v = draw(device, 32768)[:, :1]
    q = 3 * k[:, :, place, None]
    layer = filled(k + 30, v).layers[0]
    found, wanted = attend(q, layer.keys, layer.values), v[:, :, place, None].float()
    assert (found - wanted).norm() < 0.12 * wanted.norm()  # Rounding that one value costs 0.09.


class LargestFloats(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.usefixtures("small_spans")
def test_a_long_call_unpacks_only_a_span(device):
    (model, _), (k, v) = patched("llama", device, num_hidden_layers=1), draw(device, 4096)
    cache = filled(k.to(model.dtype), v.to(model.dtype))
    with LargestFloats() as largest:
        model(batch(device)[0][:, :33], past_key_values=cache)
    assert 0 < largest.elements < k.numel() / 16


@pytest.mark.parametrize("end", [0, 2, 64, 100, 256, 270])
def test_cropping_keeps_the_earlier_values_and_leaves_nothing_of_the_later(device, end):
    k, v = draw(device, LENGTH)
    cache = filled(k, v)
    before, twin = cache.layers[0].keys.clone(), copy.deepcopy(cache)
    cache.crop(end - LENGTH)
    twin.crop(end or -1000)
    for each in (cache, twin):
        assert each.get_seq_length() == end and torch.equal(each.layers[0].keys, before[:, :, :end])
    cache.update(v, k, 0)
    assert (cache.layers[0].keys - torch.cat((k[:, :, :end], v), 2)).abs().max() < 0.5


def test_a_sliding_window_forgets_unless_it_records(device):
    k, v = draw(device, 2000)
    cache = filled(k, v, 100, "mistral", sliding_window=WINDOW)
    assert cache.nbytes < filled(k[:, :, :320], v[:, :, :320]).nbytes
    with pytest.raises(RuntimeError, match=r"cannot remove 200 tokens.*activate_past_recording"):
        cache.crop(-200)
    cache.crop(-32)
    cache.activate_past_recording()
    cache.update(k, v, 0)
    cache.crop(-2000)
    assert cache.get_seq_length() == 1968
    assert (cache.layers[0].values - v[:, :, 1968 - WINDOW + 1 : 1968]).abs().max() < 0.5


def test_sequences_can_be_reordered_repeated_selected_and_reset(device):
    cache = filled(*draw(device, LENGTH))
    before = cache.layers[0].keys
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 0, 2, 2]))
    cache.batch_select_indices(torch.tensor([True, True, True, False]))
    assert torch.equal(cache.layers[0].keys, before[[1, 0, 1]])
    cache.reset()
    assert cache.get_seq_length() == cache.nbytes == 0
    with pytest.raises(RuntimeError, match="cannot be written"):
        before.zero_()


GENERATION = {"max_new_tokens": 40, "min_new_tokens": 40, "do_sample": False}


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_each_beam_has_its_own_past(name):
    """A beam's score is that of its tokens, read one by one into a cache that is never reordered."""
    (model, _), (ids, real) = patched(name, "cpu"), batch("cpu", "left")
    ids, real = ids[:, :210], real[:, :210]
    found = model.generate(
        ids, attention_mask=real, past_key_values=Int4Cache(model.config), num_beams=3,
        return_dict_in_generate=True, output_scores=True, **GENERATION,
    )  # fmt: skip
    real, cache, total = torch.nn.functional.pad(real, (0, 40), value=1), Int4Cache(model.config), 0
    for start, stop in itertools.pairwise((0, *range(210, 250))):
        inputs = {
            "attention_mask": real[:, :stop],
            "position_ids": (real.cumsum(1) - 1).relu()[:, start:stop],
        }
        logits = model(found.sequences[:, start:stop], past_key_values=cache, **inputs).logits[:, -1]
        total += logits.log_softmax(1).gather(1, found.sequences[:, stop, None])[:, 0]
    torch.testing.assert_close(total / 40, found.sequences_scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_speculation_removes_its_wrong_guesses(device, name):
    (model, _), ids = patched(name, device), batch(device)[0][:1]
    cache = Int4Cache(model.config)
    text = model.generate(ids, past_key_values=cache, prompt_lookup_num_tokens=5, **GENERATION)
    assert cache.get_seq_length() == text.shape[1] - 1 == LENGTH + 39
    expected = model(text[:, :-1], use_cache=True).past_key_values.layers[0].values
    assert (cache.layers[0].values - expected).norm() < 0.12 * expected.norm()


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_as_the_decoders_half_of_an_encoder_decoder_cache(name):
    model, eager = patched(name, "cpu")
    source, ids = short_batch(name, "cpu")[0]["input_ids"][:2], batch("cpu")[0]

    def step(model, own, part):
        both = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        return model(source, decoder_input_ids=part, past_key_values=both).logits

    step(model, cache := Int4Cache(model.config), ids[:, :-2])
    expected = step(eager, plain_copy(cache, eager.config, eager.dtype), ids[:, -2:])
    assert_close("logits", step(model, cache, ids[:, -2:]), expected, expected)


def test_gradients_reach_the_new_tokens_and_the_past_is_constant():
    (model, eager), ids = patched("llama", "cpu"), batch("cpu")[0]
    with torch.enable_grad():
        model(ids[:, :-9], past_key_values=(cache := Int4Cache(model.config)))
        plain = plain_copy(cache, eager.config, eager.dtype)
        for each, past in ((model, cache), (eager, plain)):
            each(ids[:, -9:], past_key_values=past).logits.sum().backward()
    actual, expected = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, eager))
    assert_close("gradients", actual, expected, expected)


@pytest.mark.parametrize("how", ["autocast", "compile"])
def test_under_autocast_and_compiled(how):
    (model, _), ids = patched("llama", "cpu", num_hidden_layers=1), batch("cpu")[0]

    def last_logits(forward):
        cache = Int4Cache(model.config)
        return [forward(part, past_key_values=cache).logits for part in ids.split(LENGTH - 1, 1)][-1].float()

    expected = last_logits(model)
    with torch.autocast("cpu", enabled=how == "autocast"):
        actual = last_logits(torch.compile(model, backend="eager") if how == "compile" else model)
    assert (actual - expected).norm() < (0.1 if how == "autocast" else 1e-5) * expected.norm()


def test_refusals():
    model, ids = build("llama", "sdpa"), batch("cpu")[0]
    with pytest.raises(RuntimeError, match=r"says 'sdpa'. Call flash_ext.patch\(model\)"):
        model.generate(ids, past_key_values=Int4Cache(model.config), max_new_tokens=1)
    with pytest.raises(TypeError, match=r"model.config, not LlamaForCausalLM"):
        Int4Cache(model)
    with pytest.raises(ValueError, match="MambaConfig describes no layer"):
        Int4Cache(transformers.MambaConfig())
    with pytest.raises(TypeError, match=r"the model's type must be .* not torch.float64"):
        filled(*draw("cpu", 1, dtype=torch.float64))
