"""examples.int4_perplexity, on a tiny model that needs no download."""

import pytest
import torch

from examples import int4_perplexity as example


def test_int4_cache_is_read_in_chunks_that_equal_single_steps(monkeypatch):
    models = pytest.importorskip("tests.integrations.models")
    model, windows = models.build("llama"), torch.randint(50, (2, 170))
    results = example.measure_int4_cache(model, windows)
    own = torch.stack([model(ids[None], labels=ids[None]).loss for ids in windows]).detach().double()
    torch.testing.assert_close(results["bf16"][0], own, atol=1e-5, rtol=0)
    assert (results["Int4Cache"][0] - results["bf16"][0]).abs().max() > 1e-3

    monkeypatch.setattr(example, "CHUNK", 1)
    by_token = example.measure_int4_cache(model, windows)
    torch.testing.assert_close(by_token["Int4Cache"], results["Int4Cache"], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:flash_ext hands")
def test_products_in_fp32_leave_attention_to_attn_kvcache():
    models = pytest.importorskip("tests.integrations.models")
    model = models.build("llama").bfloat16()
    with torch.profiler.profile() as profile, example.ProductsInFp32():
        example.measure_int4_cache(model, torch.randint(50, (2, 70)))
    assert "flash_ext::attn_int4_cache" in {event.key for event in profile.key_averages()}


def test_windows_are_spread_over_the_text():
    assert example.spread_windows(torch.arange(11), 2, 3).tolist() == [[0, 1], [3, 4], [6, 7]]
    with pytest.raises(SystemExit, match="11 tokens, too few for 3 windows of 4"):
        example.spread_windows(torch.arange(11), 4, 3)
