"""What the benchmarks say below a table."""

from benchmarks.render import summary
from benchmarks.results import OURS, Ratio, Row, Table

ROWS = [Row("a", costs={OURS: 1, "x": 8, "y": 9}), Row("b", costs={OURS: 2, "x": 3, "y": 1})]


def lines(rows, rivals=("x", "y"), **goals):
    return list(summary(Table("", "us", [OURS], rows=rows), Ratio("Speed", list(rivals), **goals)))


def test_the_mean_is_geometric_and_says_how_many_rows_it_covers():
    assert lines([*ROWS, Row("c", costs={"y": 1})]) == [
        "Speed: geometric mean 2.000 over 2 of 3 rows, worst 0.500 (b)"
    ]
    assert lines(ROWS, ["z"]) == []


def test_goals_get_verdicts():
    assert lines(ROWS, least_mean=1.9, least_row=1)[1:] == [
        "PASS Speed: a mean of 1.90 or more",
        "FAIL Speed: 1.00 or more on every row. Missed on b",
    ]
    assert lines(ROWS, ["z"], least_row=1) == ["Not measured: Speed"]


def test_our_failure_misses_every_goal():
    broken = Row("c", costs={"x": 1}, failures={OURS: "wrong"})
    assert [line[:4] for line in lines([*ROWS, broken], least_mean=0.1, least_row=0.1)[1:]] == ["FAIL"] * 2
    assert lines([broken], least_row=1) == ["FAIL Speed"]
