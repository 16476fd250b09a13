"""The accuracy rule must reject large errors in small rows, which a long causal case has many of."""

import functools

import pytest

from .harness import assert_meet_rule, expectations, make_tensors, run

LENGTH = 4096


@functools.cache
def long_causal_case():
    tensors = make_tensors("cpu", True, batch=1, lengths=(LENGTH, LENGTH), heads=(1, 1))
    return run(*tensors, causal=True), expectations(*tensors, causal=True)


def test_the_right_results_pass():
    results, expected = long_causal_case()
    assert_meet_rule(results, *expected)


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
@pytest.mark.parametrize(
    ("rows", "factor"), [(512, 0.0), (256, 0.0), (4, 0.0), (LENGTH // 2, 1.1), (16, 1.05)], ids=str
)
def test_a_change_to_the_last_rows_fails(name, rows, factor):
    results, expected = long_causal_case()
    changed = results[name].clone()
    changed[:, -rows:] *= factor
    with pytest.raises(AssertionError, match=name):
        assert_meet_rule({name: changed}, *expected)


def test_a_small_head_is_not_judged_by_a_large_one():
    q, k, v, dout = make_tensors("cpu", True)
    v[:, :, 1] /= 100
    out = run(q, k, v, dout)["out"]
    out[:, :, 1] *= 1.1
    with pytest.raises(AssertionError, match="head 1;"):
        assert_meet_rule({"out": out}, *expectations(q, k, v, dout))
