"""DTensor's rules for our ops, made from the axes along which each op's work is independent.

Along a split axis, an input that has the axis is sharded and one that lacks it is replicated. An output that
lacks it is the gradient of such an input, so every rank holds a part of its sum.
"""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from ..._ops.library import ops
from .axes import DESCRIPTIONS, Axes, Description


def register_rules() -> None:
    # The public register_sharding can neither refuse a split that cuts a group of heads, nor tell apart
    # two calls that differ only in a flag, whose output shapes it would then confuse.
    every_argument_counts = RuntimeSchemaInfo(static_argnum=0)
    for name, describe in DESCRIPTIONS.items():
        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
            getattr(ops, name).default, functools.partial(_strategy, describe), every_argument_counts
        )


def _strategy(describe: Callable[[Any], Description], schema: OpSchema) -> OpStrategy:
    names = (argument.name for argument in schema.op._schema.arguments)
    arguments = dict(zip(names, schema.args_schema, strict=True))
    description = describe(SimpleNamespace(**arguments))
    inputs = [description.inputs.get(name, {}) for name, x in arguments.items() if isinstance(x, OpStrategy)]
    outputs = description.outputs
    mesh = schema.get_mesh_from_args()

    choices: list[Any] = [[Replicate()] * (len(outputs) + len(inputs))]
    for axis in inputs[0]:
        choices.append(
            [Replicate() if axes is None else _placement(axes, axis, Partial()) for axes in outputs]
            + [_placement(axes, axis, Replicate()) for axes in inputs]
        )

    def splits_evenly(specs: list[Any], _: Any) -> bool:
        for axis, size in description.must_divide.items():
            cuts = (dim for dim, each in enumerate(specs[0].placements) if each == Shard(inputs[0][axis]))
            if size % math.prod(map(mesh.size, cuts)):
                return False
        return True

    return expand_to_full_mesh_op_strategy(
        mesh, schema, choices, input_index=len(outputs), is_valid_strategy_cb=splits_evenly
    )


def _placement(axes: Axes, axis: str | int, without: Placement) -> Placement:
    return Shard(axes[axis]) if axis in axes else without
