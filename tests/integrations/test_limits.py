"""What the backend refuses, how it reads masks, and what importing and registering change."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import flash_ext
from flash_ext._unserved import handing_back
from flash_ext.integrations.transformers.forward import attention_forward
from flash_ext.integrations.transformers.masks import make_mask
from tests.attention import harness

from .harness import watch
from .models import build


@pytest.mark.parametrize("argument", ["indices", "block_indices", "sinks"])
def test_sparse_attention_is_refused_in_a_model_that_was_switched_by_hand(argument):
    q = torch.randn(1, 2, 3, 8)
    with pytest.raises(NotImplementedError, match=f"passes {argument}"):
        attention_forward(torch.nn.Identity(), q, q, q, None, **{argument: torch.ones(1)})


def test_without_a_mask_the_flags_mean_what_they_mean_to_sdpa():
    module, q = torch.nn.Identity(), torch.randn(1, 2, 6, 8)
    module.is_causal = True
    with watch() as calls:
        for options in ({}, {"is_causal": False}, {"sliding_window": 3}):
            attention_forward(module, q, q, q, None, **options)
    assert [(o.window_left, o.window_right) for o in calls.attention] == [(-1, 0), (-1, -1), (-1, 0)]


def test_a_mask_acts_as_eagers_tensor_and_edits_count():
    mask, q = make_mask(1, 4, 4), torch.randn(1, 2, 4, 8)
    assert mask.to("cpu").built is None
    causal = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
    assert torch.equal(mask == 0, causal)
    assert torch.equal(torch.cat([mask, mask], -1), (torch.zeros(4) + mask).repeat(1, 1, 1, 2))
    mask[..., 1:] = -torch.inf
    out, _ = attention_forward(torch.nn.Identity(), q, q, q, mask)
    torch.testing.assert_close(out, q[:, None, :, 0].expand(1, 4, 2, 8))


def test_a_mask_with_gaps_stays_dense():
    mask = make_mask(1, 6, 6, mask_function=lambda batch, head, q, k: (q - k) % 2 == 0)
    assert mask.key_range is None
    assert torch.equal(mask.mask[0, 0], (torch.arange(6)[:, None] - torch.arange(6)) % 2 == 0)


@pytest.mark.parametrize("backend", ["fext", "flash_ext"])
def test_a_model_with_its_own_attention_is_refused(backend):
    with pytest.raises(ValueError, match="cannot serve BloomForCausalLM"):
        build("bloom", backend)


def test_a_tower_that_reads_its_own_mask_keeps_its_backend():
    def tower(backend):
        config = transformers.Gemma4AudioConfig(hidden_size=32, num_hidden_layers=1, output_proj_dims=8)
        return transformers.AutoModel.from_config(config, attn_implementation=backend)

    patched, switched = tower(None), tower("eager")
    default = patched.config._attn_implementation
    assert "Gemma4AudioModel: it computes attention itself" in str(flash_ext.patch(patched))
    with pytest.warns(UserWarning, match="hands Gemma4AudioModel back"):
        built = tower("flash_ext")
    handing_back._warned.clear()
    with pytest.warns(UserWarning, match="hands Gemma4AudioModel back"):
        switched.set_attn_implementation("flash_ext")
    assert {model.config._attn_implementation for model in (patched, built)} == {default}
    assert switched.config._attn_implementation == "eager"


def test_the_alias_can_be_set_later_and_loaded(tmp_path):
    model = build("gpt_oss")
    model.set_attn_implementation("flash_ext")
    assert model.config._attn_implementation == "fext"
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="flash_ext")
    assert loaded.config._attn_implementation == "fext"


FRESH_PROCESS = """
import sys, torch, flash_ext
flash_ext.patch(torch.nn.RMSNorm(8))
assert "transformers" not in sys.modules
flash_ext.register()
flash_ext.register()
from transformers import AutoModel, LlamaConfig
for asked, given in (("flash_ext", "fext"), ("fext", "fext"), (None, "sdpa")):
    config = LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1, head_dim=8)
    model = AutoModel.from_config(config, attn_implementation=asked)
    assert model.config._attn_implementation == given
    model(torch.tensor([[1, 2, 3]]))
"""


def test_names_in_a_fresh_process():
    beside_package = Path(flash_ext.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS], cwd=beside_package, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def packed_by(boundaries, device="cpu"):
    torch.manual_seed(0)
    q = harness.make_qkv(device, batch=1, lengths=(12, 12))[0].transpose(1, 2)
    return attention_forward(torch.nn.Identity(), q, q, q, None, cu_seq_lens_q=boundaries, is_causal=True)[0]


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.long, torch.Tensor.cpu, lambda x: x.long().repeat_interleave(2)[::2]],
    ids=["int64", "host", "strided"],
)
def test_boundaries_are_converted(device, convert):
    boundaries = torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
    assert torch.equal(packed_by(convert(boundaries), device), packed_by(boundaries, device))


@pytest.mark.parametrize("bad", [[0, 5, 2**32 + 5], [0, 9, 4, 12], [-3, 5, 12]], ids=str)
def test_bad_boundaries_touch_nothing_out_of_bounds(device, bad):
    assert packed_by(torch.tensor(bad, device=device), device).isfinite().all()


def test_boundaries_of_floats_are_refused():
    boundaries = torch.tensor([0, 5, 9, 12])
    with pytest.raises(TypeError, match=r"cu_seq_lens_q must be a tensor of torch\.int32"):
        packed_by(boundaries.float())
