"""Patched models beside stock ones, and a training step to compare them by."""

import contextlib

import torch
from torch import nn

import flash_ext

from .models import batch, build
from .test_patch import Gated, Scaler


def pair(device="cpu", name="llama", **changes):
    """A patched model and a stock one. Attention stays, so that fp32 runs our kernels on a GPU too."""
    model, stock = (build(name, **changes).to(device) for _ in range(2))
    flash_ext.patch(model, attention=False)
    return model, stock


def ids(model):
    return batch("llama", model.device)[0]["input_ids"]


def step(model, around_forward=contextlib.nullcontext):
    """The logits and all gradients."""
    model.zero_grad()
    with around_forward():
        logits = model(ids(model), use_cache=False).logits
    logits.sin().mean().backward()
    return logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def mlp_of(model):
    return model.model.layers[0].mlp


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(Scaler(), Gated())
