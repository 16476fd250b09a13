"""Models that have heads of 512 run all their attention on our kernels."""

import copy

import torch
from attention.harness import skip_unless_built

import flash_ext

from .diffusers_models import diffusers
from .harness import assert_matches, place, working_type
from .models import shrunk


def patched_twin(eager, device):
    skip_unless_built(device, working_type(device), (512, 512))
    model = copy.deepcopy(eager)
    flash_ext.patch(model)
    return model


def test_gemma_4(device):
    eager, inputs = shrunk("gemma4_text", device)
    place(eager, device).set_attn_implementation("eager")
    widths = [layer.head_dim for layer in eager.modules() if type(layer).__name__.endswith("Attention")]
    calls = assert_matches(patched_twin(eager, device), eager, forward=lambda model: model(**inputs)[0][0])
    calls.assert_served()
    assert 512 in widths and len(calls.attention) == len(widths)


def test_an_image_vae(device):
    eager = place(diffusers.AutoencoderKL(block_out_channels=(512,), layers_per_block=1), device)
    image = torch.randn(1, 3, 9, 10).to(device)
    calls = assert_matches(
        patched_twin(eager, device), eager, forward=lambda model: model(image.to(model.dtype)).sample
    )
    calls.assert_served()
    assert len(calls.attention) == 2
