"""For each op, the axes along which its work is independent, and where each of its tensors has them.

Each function takes the op's arguments by name. An op may be split along the axes of its first tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

# From an axis to its dimension. A tensor lacks the axes that it is broadcast along.
Axes = dict[str | int, int]


@dataclass
class Description:
    inputs: dict[str, Axes]  # A tensor that is left out has none.
    outputs: list[Axes | None]  # None for the empty output that was not asked for
    must_divide: Axes = field(default_factory=dict)  # what the number of shards along an axis must divide


def _named(tensor: Any, letters: str) -> Axes:
    """`letters` marks the batch and the heads among the tensor's last dimensions, as "b.h." does."""
    if tensor is None:
        return {}
    dims = enumerate(zip(letters[-tensor.ndim :], tensor.shape, strict=True))
    return {letter: dim for dim, (letter, size) in dims if letter != "." and size != 1}


def _attention_inputs(call: Any) -> Description:
    if call.dropout_p:
        raise NotImplementedError(
            "dropout_p must be 0 with DTensors: every shard would drop the same weights. Call attention on "
            "to_local() tensors, with a dropout_seed for each shard."
        )
    layout = "bh.." if call.heads_first else "b.h."
    letters = dict.fromkeys(("dout", "q", "k", "v", "out"), layout) | {
        "dlse": "bh.",
        "row_stats": "bh..",
        "out_residual": "bh...",
        "key_range": "b..",
        "mask": "bh..",
        "bias": "bh..",
        "alibi_slopes": "bh",
        "sink_logits": "h",
    }
    inputs = {name: _named(getattr(call, name, None), each) for name, each in letters.items()}
    heads, kv_heads = (x.shape[layout.index("h")] for x in (call.q, call.k))
    # Every rank needs whole groups of query heads, unless there is one key head for all.
    must_divide: Axes = {} if heads == kv_heads else {"h": heads if kv_heads == 1 else kv_heads}
    return Description(inputs, [], must_divide)


def _attention(call: Any, training: bool = False) -> Description:
    description = _attention_inputs(call)
    out = description.inputs["q"]
    lse = {axis: "bh".index(str(axis)) for axis in out}
    description.outputs = [out, lse, lse, lse] if training else [out, lse]
    return description


def _attention_backward(call: Any) -> Description:
    description = _attention_inputs(call)
    wanted = dict.fromkeys("qkv", True) | {
        "bias": call.bias_grad,
        "sink_logits": call.sink_logits is not None,
    }
    description.outputs = [description.inputs[name] if asked else None for name, asked in wanted.items()]
    return description


def _rows(call: Any, *names: str, elementwise: bool = False) -> dict[str, Axes]:
    """Axes are counted from the end, as broadcasting aligns them. The row itself is not one."""
    tensors = {name: x for name in names if (x := getattr(call, name)) is not None}
    return {
        name: {dim - x.ndim: dim for dim in range(x.ndim if elementwise else x.ndim - 1) if x.shape[dim] != 1}
        for name, x in tensors.items()
    }


def _row_op(call: Any, names: tuple[str, ...], outputs: int = 1, elementwise: bool = False) -> Description:
    """An op whose outputs are shaped like its first input."""
    inputs = _rows(call, *names, elementwise=elementwise)
    return Description(inputs, [inputs[names[0]]] * outputs)


def _rms_norm_backward(call: Any) -> Description:
    inputs = _rows(call, "dout", "dsum", "x")
    dx = inputs["x"]
    return Description(
        inputs, [dx, {} if call.weight_grad else None, None if call.copy_dtype is None else dx]
    )


def _layer_norm_backward(call: Any) -> Description:
    inputs = _rows(call, "dout", "x")
    return Description(
        inputs, [inputs["x"], {} if call.weight_grad else None, None if call.bias_dtype is None else {}]
    )


def _qk_norm_rope(call: Any) -> Description:
    """Only an axis that both have is split. Along any other, one result would count as a partial sum."""
    inputs = _rows(call, "q", "k", "cos", "sin")
    shared = inputs["q"].keys() & inputs["k"].keys()
    inputs = {name: {axis: axes[axis] for axis in axes if axis in shared} for name, axes in inputs.items()}
    return Description(inputs, [inputs["q"], inputs["k"]])


def _ada_norm_backward(call: Any) -> Description:
    inputs = _rows(call, "dout", "x", "scale")
    dscale = None if call.shift_dtype is None else inputs["scale"]
    return Description(inputs, [inputs["x"], dscale, dscale])


DESCRIPTIONS: dict[str, Callable[[Any], Description]] = {
    "attn_fwd": _attention,
    "attn_fwd_train": partial(_attention, training=True),
    "attn_bwd": _attention_backward,
    "attn_varlen_fwd": _attention,
    "attn_varlen_fwd_train": partial(_attention, training=True),
    "attn_varlen_bwd": _attention_backward,
    "packed_offsets": lambda _: Description({}, [{}]),
    "rms_norm": partial(_row_op, names=("x",)),
    "rms_norm_no_grad": partial(_row_op, names=("x",)),
    "add_rms_norm": partial(_row_op, names=("x", "residual"), outputs=2),
    "rms_norm_bwd": _rms_norm_backward,
    "layer_norm": partial(_row_op, names=("x",)),
    "layer_norm_bwd": _layer_norm_backward,
    "ada_norm": partial(_row_op, names=("x", "scale", "shift")),
    "ada_norm_bwd": _ada_norm_backward,
    "rope": partial(_row_op, names=("x", "cos", "sin")),
    "qk_norm_rope": _qk_norm_rope,
    "glu": partial(_row_op, names=("gate", "up"), elementwise=True),
    "glu_bwd": partial(_row_op, names=("dout", "gate", "up"), outputs=2, elementwise=True),
}
