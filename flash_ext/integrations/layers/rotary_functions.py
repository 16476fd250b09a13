"""Stand-ins for transformers' rotary functions, and the test of which one a function is."""

import inspect
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from ..._unserved.handing_back import Unserved, serve
from .probing import agrees, attempt
from .rotary_conventions import CONVENTIONS, HEAD_DIM, HEADS_FIRST, Convention
from .turn import Turn

OPERATION = "the rotary embedding"


@dataclass(frozen=True)
class Rotation:
    """A form of rotary embedding."""

    interleaved: bool
    full_tables: bool
    widens: bool  # whether the result has the tables' type when that is wider
    first_half: bool = False  # the tables hold their entries twice over, and the first half is read
    unweaves: bool = False  # the even channels move before the odd ones first


_ROTATIONS = [
    Rotation(interleaved, full_tables, widens, first_half, unweaves)
    for unweaves, first_half, interleaved, full_tables, widens in product((False, True), repeat=5)
    if not (first_half and full_tables) and not (unweaves and interleaved)
]

Form = tuple[Rotation, Convention, bool]  # the fields of a StandIn, after the first


@dataclass(frozen=True)
class StandIn:
    original: Any
    rotation: Rotation
    convention: Convention
    contiguous: bool  # whether the result must be, as the layer may take a view of it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return serve(OPERATION, self.rotate, self.original, *args, **kwargs)

    @property
    def takes_both(self) -> bool:
        return self.convention.takes_both

    @property
    def only_turns(self) -> bool:
        """Whether the Turn that `read` returns is all that it does."""
        return not (self.contiguous or self.rotation.unweaves or self.convention.splits_heads)

    @property
    def is_usual(self) -> bool:
        """Whether it takes (batch, heads, seq, dim) and tables of (batch, seq, dim), as Llama's does."""
        return self.rotation.full_tables and self.convention.read in HEADS_FIRST

    def read(self, *args: Any, **kwargs: Any) -> tuple[tuple[Tensor, ...], Turn]:
        form = self.rotation
        inputs, cos, sin = self.convention.read(*args, **kwargs)
        if form.first_half:
            cos, sin = (table[..., : table.shape[-1] // 2] for table in (cos, sin))
        return inputs, Turn(cos, sin, form.interleaved, form.full_tables, form.widens, keeps_order=True)

    def rotate(self, *args: Any, **kwargs: Any) -> Any:
        inputs, turn = self.read(*args, **kwargs)
        if self.rotation.unweaves:
            inputs = tuple(x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in inputs)
        results = turn.run(*inputs)
        if isinstance(results, Unserved):
            return results
        if self.convention.splits_heads:
            results = [out.flatten(-2) for out in results]
        if self.contiguous:
            results = [out.contiguous() for out in results]
        return results[0] if len(results) == 1 else tuple(results)


def match_function(function: Any, any_order: bool) -> Form | None:
    # With the kernels package installed, the function is wrapped in a module.
    function = getattr(function, "forward", function)
    conventions = [each for each in CONVENTIONS if _parameters(each.read) == _parameters(function)]
    for convention, rotation in product(conventions, _ROTATIONS):
        examples = convention.examples(
            HEAD_DIM if rotation.full_tables or rotation.first_half else HEAD_DIM // 2
        )
        if _same_formula(StandIn(function, rotation, convention, False), examples):
            return rotation, convention, not any_order and _writes_contiguously(function, examples[0])
    return None


def _parameters(function: Any) -> list[tuple[str, Any]]:
    """A default of None counts as none."""
    parameters = getattr(attempt(inspect.signature, function), "parameters", {})
    return [(name, None if each.default is each.empty else each.default) for name, each in parameters.items()]


def _results(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None if it rejects the arguments."""
    result = attempt(function, *(x.clone() if isinstance(x, Tensor) else x for x in arguments))
    return result if result is None or isinstance(result, tuple) else (result,)


def _same_formula(stand_in: StandIn, examples: list[tuple[Any, ...]]) -> bool:
    for example in examples:
        actual = _results(stand_in.original, example)
        if actual is None and example is not examples[0]:
            continue  # It cannot do that, such as to rotate part of a head, so it is never asked to.
        ours = _results(stand_in.rotate, example)
        if actual is None or ours is None or len(actual) != len(ours) or not isinstance(ours[0], Tensor):
            return False
        if not all(map(agrees, actual, ours)):
            return False
    count = 2 if stand_in.takes_both else 1
    in_half = (*(x.bfloat16() for x in examples[0][:count]), *examples[0][count:])
    actual, ours = (_results(each, in_half) for each in (stand_in.original, stand_in.rotate))
    return [x.dtype for x in actual or ()] == [x.dtype for x in ours or ()]


def _writes_contiguously(function: Any, example: tuple[Any, ...]) -> bool:
    results = _results(function, (example[0].transpose(-2, -3), *example[1:]))
    return results is not None and results[0].is_contiguous()
