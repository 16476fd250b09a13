"""A user's program that calls install(), which lasts as long as its process.

python -m tests.integrations.flash_attn_program DEVICE before|after DIRECTORY
"""

import importlib.metadata
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch

import flash_ext.flash_attn

from .harness import assert_matches, place, watch

REMOTE_MODEL = """
import torch
from flash_attn import flash_attn_varlen_qkvpacked_func
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.ops.rms_norm import RMSNorm
from transformers import PretrainedConfig, PreTrainedModel


class Config(PretrainedConfig):
    model_type = "remote"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.norm, self.rotary = RMSNorm(64), RotaryEmbedding(64)

    def forward(self, qkv, mask):
        tokens, indices, offsets, longest, _ = unpad_input(self.rotary(self.norm(qkv)), mask)
        return pad_input(flash_attn_varlen_qkvpacked_func(tokens, offsets, longest), indices, *mask.shape)
"""


def check_what_libraries_consult():
    import flash_attn.layers.rotary
    from flash_attn.flash_attn_interface import flash_attn_func

    assert flash_attn is flash_ext.flash_attn and flash_attn_func is flash_attn.flash_attn_func
    assert flash_attn.layers.rotary is sys.modules["flash_ext.flash_attn.layers.rotary"]
    assert importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn.ops.rms_norm")
    assert importlib.util.find_spec("flash_attn.cute") is None
    for spelling in ("flash_attn", "flash-attn"):
        assert importlib.metadata.version(spelling) == flash_attn.__version__
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
    assert importlib.metadata.version("torch").partition("+")[0] == torch.__version__.partition("+")[0]
    assert not list(importlib.metadata.distributions(path=[]))


def check_transformers(device):
    import transformers

    from . import models

    def gpt_neo(backend):  # It imports its helper only if FlashAttention is there.
        settings = {"num_layers": 1, "attention_types": [[["global"], 1]], "num_heads": 2, "hidden_size": 32}
        config = transformers.GPTNeoConfig(vocab_size=models.VOCAB, **settings)
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=backend).eval()

    for build in (lambda backend: models.build("mistral", backend), gpt_neo):
        model, eager = place(build("flash_attention_2"), device), place(build("eager"), device)
        for padding, op in ((None, "attn_bwd"), ("left", "attn_varlen_bwd")):
            calls = assert_matches(model, eager, *models.batch("mistral", device, padding))
            assert calls.counts[op] == model.config.num_hidden_layers


def check_diffusers(device):
    from .diffusers_models import build, run

    for backend, op in (("flash", "attn_bwd"), ("flash_varlen", "attn_varlen_bwd")):
        model, stock = place(build("flux"), device), place(build("flux"), device)
        model.set_attention_backend(backend)
        assert assert_matches(model, stock, forward=lambda model: run("flux", model)).counts[op] == 2


def check_remote_code(device, directory):
    from transformers import AutoConfig, AutoModel

    (directory / "remote.py").write_text(REMOTE_MODEL)
    classes = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "remote", "auto_map": classes}))
    config = AutoConfig.from_pretrained(directory, trust_remote_code=True)
    model = place(AutoModel.from_config(config, trust_remote_code=True), device)
    mask = torch.tensor([[1, 1, 0]], device=device)
    with watch() as calls:
        out = model(torch.randn(1, 3, 3, 2, 64).to(device, model.dtype), mask)
    assert out.any(-1).all(-1).tolist() == mask.bool().tolist()
    assert {"rms_norm", "rope", "attn_varlen_fwd_train"} <= calls.counts.keys()


def main(device, order, directory):
    if order == "before":
        flash_ext.flash_attn.install()
    from transformers.utils import import_utils

    if device == "cpu":  # transformers offers FlashAttention only beside a GPU.
        import_utils.is_torch_cuda_available = lambda: True
    if order == "after":
        importlib.import_module("transformers.models.gpt_neo.modeling_gpt_neo")
        assert not import_utils.is_flash_attn_2_available()
        assert not import_utils.is_flash_attn_greater_or_equal("2.1.0")
        with pytest.raises(RuntimeError, match="not usable"):
            check_diffusers(device)
    flash_ext.flash_attn.install()
    assert import_utils.is_flash_attn_greater_or_equal("2.1.0")
    check_what_libraries_consult()
    check_transformers(device)
    check_diffusers(device)
    check_remote_code(device, Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
