"""Which keys a query sees and which tiles a kernel visits, against a dense mask."""

from itertools import product

import pytest
from attention.formula import visible_pairs

from .described import host


def columns_of(mask):
    return [{column for column, seen in enumerate(row) if seen} for row in mask.tolist()]


def both_orientations(q_len, k_len, window):
    """Each band, with the set of columns that each of its rows sees."""
    band, mask = host.Band(q_len, k_len, *window), visible_pairs(q_len, k_len, "cpu", window=window)
    assert band.is_full() == band.transposed().is_full() == bool(mask.all())
    return (band, columns_of(mask)), (band.transposed(), columns_of(mask.T))


def check_block(band, seen, begin, end, tile_widths, case):
    """The block of rows may hang over either end of the matrix."""
    rows = seen[max(begin, 0) : max(end, 0)]
    by_any = set().union(*rows)
    case = f"{case}, rows {begin} to {end}"
    assert set(range(*band.seen_by_any(begin, end))) == by_any, case
    if rows:
        assert set(range(*band.seen_by_all(begin, end))) == set.intersection(*rows), case
    for width in tile_widths:
        origin, count = band.tiles_for(begin, end, width)
        if not by_any:
            assert count == 0, case
            continue
        assert origin % 16 == 0 and origin <= min(by_any) < origin + 16, case
        assert origin + (count - 1) * width <= max(by_any) < origin + count * width, case


@pytest.mark.parametrize("q_len", range(1, 8))
def test_every_small_band_and_block(q_len):
    for k_len, left, right in product(range(1, 8), range(-1, 9), range(-1, 9)):
        case = f"{q_len} x {k_len}, window {(left, right)}"
        for band, seen in both_orientations(q_len, k_len, (left, right)):
            assert [set(range(*band.seen_by(row))) for row in range(len(seen))] == seen, case
            for begin in range(-2, len(seen) + 1):
                for end in range(begin + 1, len(seen) + 3):
                    check_block(band, seen, begin, end, [16], case)


@pytest.mark.parametrize(
    "lengths", [(64, 64), (129, 127), (193, 385), (400, 17), (1, 300), (577, 577)], ids=str
)
def test_real_tile_sizes(lengths):
    for window in [(-1, -1), (-1, 0), (0, 0), (15, 0), (16, 1), (128, -1), (63, 200)]:
        for (band, seen), height in product(both_orientations(*lengths, window), (64, 128, 192)):
            for begin in range(-height, len(seen) + 64, 64):
                check_block(band, seen, begin, begin + height, range(32, 193, 16), f"window {window}")


@pytest.mark.parametrize("lengths", [(2**30, 2**30), (1, 2**30), (2**30, 1)], ids=str)
@pytest.mark.parametrize("side", [0, 5, 2**30 - 2, 2**31 - 1, 2**40])
def test_the_longest_sequences_do_not_overflow(lengths, side):
    q_len, k_len = lengths
    band, shift = host.Band(q_len, k_len, side, side), k_len - q_len
    for oriented, rows, columns, offset in [
        (band, q_len, k_len, shift),
        (band.transposed(), k_len, q_len, -shift),
    ]:
        for row in (0, rows // 2, rows - 1):
            expected = range(max(row + offset - side, 0), min(row + offset + side + 1, columns))
            assert range(*oriented.seen_by(row)) == expected
            origin, count = oriented.tiles_for(row, row + 1, 192)
            assert count == (-((origin - expected.stop) // 192) if expected else 0)
