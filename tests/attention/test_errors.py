"""A wrong argument is named, with what was given and what would do, alike on every device."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from flash_ext import attn_fwd
from flash_ext.attention import cuda_support, dense
from flash_ext.attention.checks import Sizes
from flash_ext.reference.attention import Options

from . import formula
from .harness import skip_unless_built


class Zeros:
    """A tensor to be made on the test's device."""

    def __init__(self, *shape, dtype=torch.bfloat16, device=None):
        self.shape, self.dtype, self.device = shape, dtype, device

    def on(self, device):
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device or device)


def call(device, **changes):
    arguments = {"q": Zeros(2, 5, 4, 16), "k": Zeros(2, 7, 2, 16), "v": Zeros(2, 7, 2, 8)} | changes
    return attn_fwd(**{name: x.on(device) if isinstance(x, Zeros) else x for name, x in arguments.items()})


WRONG = [
    ({"q": [1.0]}, TypeError, r"q must be a tensor of .*, got \[1.0\]"),
    ({"v": None}, TypeError, "v must be a tensor of .*, got None"),
    ({"q": Zeros(2, 5, 4, 16, dtype=torch.int32)}, TypeError, "q must be .*float16.*, got a torch.int32"),
    (
        {"k": Zeros(2, 7, 2, 16, dtype=torch.half)},
        TypeError,
        "k must be torch.bfloat16 like q, got .*float16",
    ),
    ({"v": Zeros(2, 7, 2, 8, device="meta")}, ValueError, "v must be on .*, got meta"),
    ({"q": Zeros(5, 4, 16)}, ValueError, r"q must be \(batch, seq, heads, dim\), got .*\(5, 4, 16\)"),
    ({"k": Zeros(1, 7, 2, 16)}, ValueError, "k must be .* with q's batch 2 and dim 16"),
    ({"k": Zeros(2, 7, 2, 8)}, ValueError, "k must be .* with q's batch 2 and dim 16"),
    ({"v": Zeros(2, 6, 2, 8)}, ValueError, r"v must be shaped like k .*\(2, 7, 2\)"),
    ({"q": Zeros(2, 5, 3, 16)}, ValueError, "q's heads must be a multiple of k's, got 3 and 2"),
    ({"layout": "bhsd"}, ValueError, r"got 5 and 7 .*\(batch, heads, seq, dim\)"),
    (
        {"q": Zeros(2, 5, 4, 513), "k": Zeros(2, 7, 2, 513)},
        ValueError,
        "q's head dim must be 1 to 512, got 513",
    ),
    ({"v": Zeros(2, 7, 2, 0)}, ValueError, "v's head dim must be 1 to 512, got 0"),
    ({"layout": "sbhd"}, ValueError, "layout must be 'bshd' or 'bhsd', got 'sbhd'"),
    ({"layout": None}, TypeError, "layout must be"),
    ({"causal": "yes"}, TypeError, "causal must be True or False, got 'yes'"),
    ({"deterministic": 1}, TypeError, "deterministic must be True or False"),
    ({"precise_grad": None}, TypeError, "precise_grad must be True or False"),
    ({"return_lse": 0}, TypeError, "return_lse must be True or False"),
    ({"scale": Zeros()}, TypeError, "scale must be a Python number"),
    ({"scale": math.nan}, ValueError, "scale must be between .*, got nan"),
    ({"scale": math.inf}, ValueError, "scale must be between .*, got inf"),
    ({"window": 5}, TypeError, r"window must be \(left, right\).*, got 5"),
    ({"window": (1, 2, 3)}, ValueError, "window must be"),
    ({"window": (1.0, 0)}, TypeError, "window must be"),
    ({"window": (-2, 0)}, ValueError, r"window must be .*, got \(-2, 0\)"),
    ({"softcap": -1.0}, ValueError, "softcap must be between 0 and"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
    ({"dropout_p": True}, TypeError, "dropout_p must be a Python number"),
    ({"dropout_seed": 3}, TypeError, "dropout_seed must be a tensor of torch.int64, got 3"),
    ({"dropout_seed": Zeros(2, dtype=torch.int64)}, ValueError, "dropout_seed must be .* one element"),
    (
        {"key_range": Zeros(2, 5, 2, dtype=torch.float)},
        TypeError,
        "key_range must be a tensor of torch.int32",
    ),
    ({"key_range": Zeros(2, 7, 2, dtype=torch.int32)}, ValueError, r"key_range must be .*\(2 or 1, 5, 2\)"),
    ({"mask": Zeros(5, 7)}, TypeError, "mask must be a tensor of torch.bool"),
    ({"mask": Zeros(2, 5, 7, dtype=torch.bool)}, ValueError, r"mask must be broadcastable .*\(2, 4, 5, 7\)"),
    ({"mask": Zeros(5, 7, dtype=torch.bool, device="meta")}, ValueError, "mask must be on"),
    ({"bias": Zeros(5, 7, dtype=torch.bool)}, TypeError, "bias must be a tensor of torch.float16"),
    ({"bias": Zeros(1, 1, 1, 5, 7)}, ValueError, "bias must be broadcastable"),
    ({"alibi_slopes": Zeros(4)}, TypeError, "alibi_slopes must be a tensor of torch.float32"),
    ({"alibi_slopes": Zeros(2, dtype=torch.float)}, ValueError, r"alibi_slopes must be \(heads,\) = \(4,\)"),
    ({"sink_logits": Zeros(1, 4)}, ValueError, r"sink_logits must be \(heads,\) = \(4,\)"),
]


@pytest.mark.parametrize(("changes", "error", "message"), WRONG, ids=[",".join(row[0]) for row in WRONG])
@pytest.mark.parametrize("v_dim", [8, 16])  # With q's, the call is first tried without the full checks.
def test_a_wrong_argument(device, v_dim, changes, error, message):
    with pytest.raises(error, match=message):
        call(device, **{"v": Zeros(2, 7, 2, v_dim)} | changes)


def test_options_that_are_off_are_accepted(device):
    skip_unless_built(device, torch.bfloat16, (16, 8))
    off = {"softcap": 0, "dropout_p": 0, "dropout_seed": Zeros(1, dtype=torch.int64), "window": (None, -1)}
    assert call(device, **off).shape == (2, 5, 4, 8)


# Fake tensors take the GPU's path through Python on any machine.


def test_fp32_is_refused_on_a_gpu():
    x = Zeros(1, 4, 2, 8, dtype=torch.float32)
    with FakeTensorMode(), pytest.raises(TypeError, match=r"q must be .*bfloat16 on CUDA .*autocast"):
        call("cuda", q=x, k=x, v=x)


@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0, -1e-50])
def test_fitting_inputs_to_the_kernels_keeps_the_result(scale):
    q, k, v = (torch.randn(1, 6, 2, dim, dtype=torch.float64) for dim in (5, 5, 11))
    options = Options(scale=scale)
    *fitted, options = cuda_support.fit(q, k, v, options, Sizes(1, 2, 2, 6, 6, 5, 11))
    assert [x.shape[3] for x in fitted] == [8, 8, 16] and options.scale > 1e-38
    out, lse = formula.attention(*fitted, scale=options.scale)
    torch.testing.assert_close((out[..., :11], lse), formula.attention(q, k, v, scale=scale))


def alike(*shape, names="qkv", **others):
    return dict.fromkeys(names, Zeros(*shape, **others))


NEARLY_PLAIN = [
    {},
    {"causal": True, "window": (3, 2), "scale": 0.5, "precise_grad": True},
    {"window": (None, 2)},
    *({"scale": scale} for scale in (0.0, -0.5, 1e-30, 1e38, 2)),
    {"layout": "bhsd", **alike(2, 1, 7, 16, names="kv")},
    *(alike(2, 5, 4, dim) for dim in (0, 12, 256, 264)),
    *(alike(2, 5, 4, 16, dtype=dtype) for dtype in (torch.half, torch.float, torch.double, torch.int32)),
    *(alike(*shape, names="kv") for shape in ((1, 7, 2, 16), (2, 7, 0, 16), (2, 7, 8, 16), (2, 7, 2, 8))),
    alike(2, 7, 2, 16, names="k", device="meta"),
    alike(2, 7, 2, 16, names="v", device="meta"),
    alike(2, 5, 0, 16, names="q"),
    alike(5, 4, 16),
]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("changes", NEARLY_PLAIN, ids=",".join)
def test_the_short_way_ends_as_the_full_checks_do(monkeypatch, device, changes, autocast):
    seen = []

    def attend(q, k, v, options, *flags):
        seen.append(([(x.shape, x.dtype) for x in (q, k, v)], *options, *flags))
        return q, q

    monkeypatch.setattr(dense, "attend", attend)
    for ready_head_dim in (dense._ready_head_dim, lambda *_: 0):
        monkeypatch.setattr(dense, "_ready_head_dim", ready_head_dim)
        try:
            with torch.autocast(device, torch.float16, enabled=autocast):
                call(device, **{"v": Zeros(2, 7, 2, 16)} | changes)
        except (TypeError, ValueError) as error:
            seen.append(repr(error))
    short, full = seen
    assert short == full


def test_a_plain_call_takes_the_short_way(monkeypatch, device):
    skip_unless_built(device, torch.bfloat16, (16, 16))
    monkeypatch.delattr(dense, "validate")
    assert call(device, v=Zeros(2, 7, 2, 16), causal=True, scale=0.5).shape == (2, 5, 4, 16)
