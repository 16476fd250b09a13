"""Continuous batching on "flash_attention_2", after an install() that lasts as long as its process.

python -m tests.integrations.flash_attn_batching_program DEVICE
"""

import sys
from unittest import mock

from transformers.generation.continuous_batching import initialization
from transformers.modeling_flash_attention_utils import FLASH_ATTENTION_COMPATIBILITY_MATRIX
from transformers.utils import import_utils

import flash_ext.flash_attn
from flash_ext.flash_attn import flash_attn_interface

from .batching import assert_greedy, generate, prompts
from .harness import place
from .models import build


def pretend_there_is_a_gpu():
    """transformers offers FlashAttention, and then a block table, only beside one."""
    import_utils.is_torch_cuda_available = lambda: True
    FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]["supported_devices"] = [(lambda: True, "cuda")]
    initialization.is_torch_xpu_available = lambda: True


def main(device):
    changes = {}
    if device == "cpu":
        pretend_there_is_a_gpu()
        # As CUDA graphs would, compiling pads a step with empty requests.
        compiling = {"backend": lambda graph, inputs: graph, "mode": "default", "dynamic": True}
        changes = {"use_cuda_graph": False, "decode_compile_config": compiling}
    flash_ext.flash_attn.install()

    sliding = place(build("gemma3_text", "flash_attention_2"), device)
    assert_greedy(generate(sliding, use_cuda_graph=device == "cuda"), build("gemma3_text"), device)

    model = place(build("llama", "flash_attention_2"), device)
    attend = flash_attn_interface.attend_to_cache
    with mock.patch.object(flash_attn_interface, "attend_to_cache", wraps=attend) as paged:
        # Three requests decode in a step of four.
        results = generate(model, prompts(2, 3, 6), max_requests_per_batch=4, **changes)
    assert paged.called
    assert_greedy(results, build("llama"), device)
    flash_ext.check()


if __name__ == "__main__":
    main(*sys.argv[1:])
