"""Up to 128 keys. On Hopper one block holds them all, and writes dq without summing it."""

import pytest
import torch
from support.accuracy import assert_repeats

from .harness import check, make_qkv, make_tensors, run
from .option_sets import OPTIONS, Shape, check_options
from .test_varlen import check as check_packed
from .test_varlen import offsets


@pytest.mark.parametrize("dim", [24, 40, 64, 80, 128, 160, 192])
@pytest.mark.parametrize("lengths", [(128, 128), (333, 77), (1500, 65), (100, 127)], ids=str)
def test_every_query_gets_its_gradient(device, dim, lengths, causal):
    check(*make_qkv(device, lengths=lengths, heads=(6, 2), dims=(dim, dim)), True, causal=causal)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dim", [32, 64, 128])
def test_options(device, name, dim):
    check_options(device, (name,), Shape(2, (300, 99), (4, 2), (dim, dim)))


def test_tiles_that_a_mask_leaves_out_get_zeros(device):
    mask = torch.ones(600, 100, dtype=torch.bool, device=device)
    mask[100:450] = False
    results = check(*make_qkv(device, lengths=(600, 100)), True, mask=mask)
    assert not results["dq"][:, 100:450].any()


def test_packed_beside_sequences_that_are_summed(device, causal):
    given = offsets(device, [1, 200, 300, 2500, 2600, 2700], [0, 128, 257, 4400, 4400, 4470])
    check_packed(*make_qkv(device, batch=1, lengths=(2705, 4470)), True, causal=causal, **given)


def test_results_repeat_bitwise(cuda):
    tensors = make_tensors(cuda, True, lengths=(3000, 128), heads=(4, 1))
    assert_repeats(10, lambda: run(*tensors, deterministic=True))
