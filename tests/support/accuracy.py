"""The accuracy rule, and failure messages that say where an error lies."""

import math

import torch

OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3
BLOCK_ROWS = 16


def assert_accurate(name, actual, exact, yardstick, *, factor=OUTPUT_FACTOR, floor=1e-5, axes=None, rows=-2):
    """The error is at most `factor` times the yardstick's, plus one rounding step and `floor`.

    That holds for the largest error, and in the 2-norm for each block of rows along dimension `rows`, so that
    small rows are not judged by the errors of large ones.

    `exact` is the formula in fp64 and `yardstick` is the formula in the inputs' type. `floor` suits
    inputs of unit scale. `axes` names the dimensions in a failure message. NaN never passes.
    """
    assert exact.shape == yardstick.shape, f"{name}: the test's own results differ in shape"
    exact = exact.detach().double()
    if not exact.numel():
        return assert_within(name, actual, exact, floor)
    yardstick_error, size = _error(yardstick, exact), exact.nan_to_num(posinf=0, neginf=0).abs()
    worst, largest = torch.stack([yardstick_error.max(), size.max()]).tolist()
    assert math.isfinite(worst), f"{name}: the yardstick is not finite, so it bounds nothing"
    assert_within(
        name, actual, exact, floor + factor * worst + rounding_step(largest, actual.dtype), axes=axes
    )

    error, yardstick_error, size = (
        _by_block(x, rows) for x in (_error(actual, exact), yardstick_error, size)
    )
    info = torch.finfo(actual.dtype)
    # Where terms cancel, fp32 leaves a few of its own steps, however small the result.
    noise = floor / 4 + 4 * torch.finfo(torch.promote_types(actual.dtype, torch.float32)).eps * largest
    allowed = noise + factor * yardstick_error + info.eps * size.clamp(min=info.tiny)
    if (bad := error > allowed).any():
        at = (error / allowed).argmax()
        error, yardstick_error, size = (x.flatten()[at].item() for x in (error, yardstick_error, size))
        raise AssertionError(
            f"{name} {tuple(bad.shape)}: the worst block of rows has values of {size:.3g} and errors of "
            f"{error:.3g}, where the yardstick's are {yardstick_error:.3g}. Wrong in {_locate(bad, axes)}"
        )


def _by_block(x, rows):
    """Gives each element the root mean square of its block. Rows too few for a block join another."""
    if x.dim() < 2:
        return x.square().mean().sqrt().expand(x.shape)
    squares = x.movedim(rows, -2).square().mean(-1)
    shape = squares.shape
    if shape[-1] < BLOCK_ROWS:
        squares = squares.flatten()
    count = squares.shape[-1]
    block = (torch.arange(count, device=x.device) // BLOCK_ROWS).clamp(max=max(count // BLOCK_ROWS - 1, 0))
    means = torch.zeros_like(squares).index_add_(-1, block, squares)[..., block] / block.bincount()[block]
    return means.sqrt().reshape(*shape, 1).movedim(-2, rows).expand(x.shape)


def assert_within(name, actual, expected, allowed, *, axes=None):
    """Every error is at most `allowed`, a number or a tensor. Equal infinities pass and NaN does not."""
    assert actual.shape == expected.shape, f"{name}: shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    error = _error(actual, expected)
    bad = ~(error <= allowed) | error.isinf()
    if bad.any():
        worst = torch.where(bad, error.nan_to_num(nan=math.inf, posinf=math.inf), -1).argmax()
        index = tuple(int(i) for i in torch.unravel_index(worst.cpu(), bad.shape))
        bound = float(torch.as_tensor(allowed).expand(bad.shape)[index])
        raise AssertionError(
            f"{name} {tuple(bad.shape)}: {int(bad.sum())} of {bad.numel()} wrong, "
            f"{int(actual.isnan().sum())} NaN. Worst at {index}: {actual[index].item():.6g}, "
            f"expected {expected[index].item():.6g} within {bound:.3g}. Wrong in {_locate(bad, axes)}"
        )


def assert_identical(name, actual, expected, *, axes=None):
    """The same type and exactly the same values."""
    assert actual.dtype == expected.dtype, f"{name}: {actual.dtype}, not {expected.dtype}"
    if not torch.equal(actual, expected):
        assert_within(name, actual, expected, 0.0, axes=axes)


def assert_all(*checks):
    """Runs every check, a function of no arguments, so that one failure does not hide the others."""
    failures = []
    for check in checks:
        try:
            check()
        except AssertionError as failure:
            failures.append(str(failure))
    if failures:
        raise AssertionError("\n".join(failures))


def assert_repeats(times, call):
    """`call` returns tensors by name, bitwise the same each time. An error that moves is a race."""
    first = call()
    changes = dict.fromkeys(first, 0)
    for _ in range(times):
        for name, x in call().items():
            changes[name] += (x != first[name]).any()
    changes = {name: int(count) for name, count in changes.items() if count}
    assert not changes, f"of {times} passes, so many differed from the first: {changes}"


def relative_error(actual, exact):
    """In the L2 norm."""
    return ((actual.double() - exact).norm() / exact.norm()).item()


def rounding_step(value, dtype):
    """The distance between neighbouring numbers of `dtype` around `value`."""
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** math.floor(math.log2(max(abs(value), info.tiny)))


def _error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return torch.where(actual == expected, 0.0, (actual - expected).abs())


def _locate(bad, axes):
    """For example "batch 0; row 64-127, 200; head 1"."""
    places = []
    for dim, axis in enumerate(axes or [f"dim{dim}" for dim in range(bad.dim())]):
        indices = bad.movedim(dim, 0).reshape(bad.shape[dim], -1).any(1).nonzero().flatten().tolist()
        places.append(f"{axis} {_runs(indices)}")
    return "; ".join(places)


def _runs(indices, limit=8):
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:limit])
    return shown if len(runs) <= limit else f"{shown} ... {indices[-1]} ({len(indices)} in all)"
