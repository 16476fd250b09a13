"""examples.int4_perplexity, on a tiny model that needs no download."""

import pytest
import torch

from examples import int4_perplexity as example


def test_the_bf16_cache_follows_the_model_and_int4_departs_from_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=8, initializer_range=0.1)
    model, windows = transformers.MistralForCausalLM(config).eval(), torch.randint(50, (4, 24))
    own = example.window_losses(model, windows)
    results = {name: example.measure(model, windows, each) for name, each in example.FORMATS.items()}

    errors = {name: (losses - own).norm() for name, (losses, _) in results.items()}
    baseline = errors.pop(example.BASELINE)
    assert baseline < 2**-8 * own.norm() and min(errors.values()) > 3 * baseline
    assert results["INT4"][1] / results["bf16"][1] == (32 + 4) / 128
    assert "3.56x" in example.report(results)


def test_int4_cache_is_read_in_chunks_that_equal_single_steps(monkeypatch):
    models = pytest.importorskip("tests.integrations.models")
    model, windows = models.build("llama"), torch.randint(50, (2, 170))
    results = example.measure_int4_cache(model, windows)
    torch.testing.assert_close(results["bf16"][0], example.window_losses(model, windows), atol=1e-5, rtol=0)
    assert (results["Int4Cache"][0] - results["bf16"][0]).abs().max() > 1e-3

    monkeypatch.setattr(example, "CHUNK", 1)
    by_token = example.measure_int4_cache(model, windows)
    torch.testing.assert_close(by_token["Int4Cache"], results["Int4Cache"], atol=1e-4, rtol=0)


def test_windows_are_spread_over_the_text():
    assert example.spread_windows(torch.arange(11), 2, 3).tolist() == [[0, 1], [3, 4], [6, 7]]
    with pytest.raises(SystemExit, match="11 tokens, too few for 3 windows of 4"):
        example.spread_windows(torch.arange(11), 4, 3)
