"""FlashAttention's rotary embedding and RMSNorm, against their formulas."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from flash_ext.flash_attn.layers import rotary
from flash_ext.flash_attn.ops import rms_norm as norms
from flash_ext.flash_attn.ops.triton.rotary import apply_rotary

each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def randn(device, *shape):
    return torch.randn(shape).to(device)


def turned(x, turns, interleaved=False):
    """Pairs of x's channels, as complex numbers, times `turns` of (..., seq, pairs)."""
    pairs = torch.arange(turns.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    product = torch.complex(x[..., real], x[..., imaginary]) * turns.unsqueeze(-2)
    out = x.clone()
    out[..., real], out[..., imaginary] = product.real, product.imag
    return out


def make_turns(device):
    return torch.complex(randn(device, 12, 4), randn(device, 12, 4))


def assert_same_with_gradients(actual, expected, *inputs):
    dout = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, inputs, dout), torch.autograd.grad(expected, inputs, dout))


@each_pairing
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("first", [0, 3, [7, 0, 2]])
@pytest.mark.parametrize("packed", [False, True])
def test_apply_rotary_emb(device, interleaved, inplace, first, packed):
    turns, lengths = make_turns(device), [5, 0, 3] if packed else [5, 5, 5]
    firsts = first if isinstance(first, list) else [first] * 3
    positions = [start + step for start, count in zip(firsts, lengths, strict=True) for step in range(count)]
    x = randn(device, *((8,) if packed else (3, 5)), 2, 12).requires_grad_()
    before = x.detach().clone()
    expected = turned(x, turns[positions].view(*x.shape[:-2], 4), interleaved)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device) if packed else None
    first = torch.tensor(first, device=device) if isinstance(first, list) else first
    actual = rotary.apply_rotary_emb(x, turns.real, turns.imag, interleaved, inplace, first, offsets, 5)
    assert_close(x.detach(), expected if inplace else before)
    assert_same_with_gradients(actual, expected, x)


def test_in_place_on_views_and_without_gradients(device):
    turns, qkv = make_turns(device), randn(device, 2, 5, 3, 2, 8).requires_grad_()
    q, _, v = (qkv * 1).unbind(2)
    actual = rotary.apply_rotary_emb(q, turns.real, turns.imag, inplace=True) * v
    assert_same_with_gradients(actual, turned(qkv[:, :, 0], turns[:5]) * qkv[:, :, 2], qkv)
    x = randn(device, 2, 5, 2, 8)
    expected = turned(x, turns[:5].conj())
    assert apply_rotary(x, turns.real, turns.imag, inplace=True, conjugate=True) is x
    assert_close(x, expected)


def test_positions_outside_the_tables(device):
    turns, x = make_turns(device), randn(device, 1, 5, 2, 8)
    out = rotary.apply_rotary_emb(x, turns.real, turns.imag, seqlen_offsets=torch.tensor([10], device=device))
    assert_close(out, torch.cat((turned(x[:, :2], turns[10:]), x[:, 2:]), 1))
    with pytest.raises(ValueError, match="cos must be a table of the positions from 10 up to 15"):
        rotary.apply_rotary_emb(x, turns.real, turns.imag, seqlen_offsets=10)


@each_pairing
def test_the_plain_forms(device, interleaved):
    turns, x = make_turns(device), randn(device, 2, 12, 2, 8)
    assert_close(
        rotary.apply_rotary_emb_torch(x, turns.real, turns.imag, interleaved), turned(x, turns, interleaved)
    )
    assert_close(rotary.rotate_half(x, interleaved), turned(x, torch.full_like(turns, 1j), interleaved))


@each_pairing
@pytest.mark.parametrize("scale_base", [None, 8])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
def test_the_module(device, interleaved, scale_base, form):
    module = rotary.RotaryEmbedding(8, 100.0, interleaved, scale_base).to(device)
    with torch.inference_mode():  # Its tables must not be kept for training.
        module(torch.zeros(1, 9, 3, 1, 8, device=device))
    channels, positions = torch.arange(0, 8, 2, device=device), torch.arange(2, 7, device=device)[:, None]
    turns = torch.exp(1j * positions * 100.0 ** (-channels / 8))
    gain = ((channels + 3.2) / 11.2) ** ((positions - 7 // 2) / scale_base) if scale_base else 1.0
    q, k, v = (randn(device, 2, 5, 2, 12).requires_grad_() for _ in range(3))
    expected = torch.cat((turned(q, turns * gain, interleaved), turned(k, turns / gain, interleaved), v), 2)
    if form == "qkv":
        given = [torch.stack((q, k, v), 2)]
    else:
        given = [torch.cat((q, k, v), 2)] if form == "grouped" else [q.clone(), torch.stack((k, v), 2)]
    results = module(*given, seqlen_offset=2, num_heads_q=2)

    def joined(parts):
        return torch.cat([x.flatten(2, -2) for x in parts], 2)

    assert_close(joined(given), expected)
    assert_same_with_gradients(joined(results if form == "q and kv" else [results]), expected, q, k, v)
    assert not module.state_dict()


def normalized(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def test_rms_norm_and_its_modules(device):
    x, weight = randn(device, 3, 5, 32).requires_grad_(), randn(device, 32).requires_grad_()
    assert_same_with_gradients(norms.rms_norm(x, weight, 1e-5), normalized(x, weight), x, weight)
    for module in (norms.RMSNorm(32, device=device), norms.DropoutAddRMSNorm(32, p=0.5, device=device)):
        module.load_state_dict({"weight": weight})
        assert_close(module.eval()(x), normalized(x, weight))
    out, total = norms.DropoutAddRMSNorm(32, prenorm=True, residual_in_fp32=True, device=device)(x.half())
    assert (out.dtype, total.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("has_residual", [False, True])
def test_dropout_add_rms_norm(device, dropout_p, has_residual):
    x, residual = (randn(device, 6, 50, 32).requires_grad_() for _ in range(2))
    weight, bias, by_channel = (randn(device, 32).requires_grad_() for _ in range(3))
    by_row, residual = randn(device, 6, 50), residual if has_residual else None
    out, total, kept = norms.dropout_add_rms_norm(
        x, residual, weight, bias, dropout_p, 1e-5, by_row, by_channel, True, False, True
    )
    assert kept.dtype == torch.uint8 and abs(kept.float().mean() - (1 - dropout_p)) < 0.02
    expected = x * kept * by_channel * by_row[..., None] / (1 - dropout_p) + (residual if has_residual else 0)
    assert_close(total, expected)
    assert_same_with_gradients(out, normalized(expected, weight) + bias, x)
