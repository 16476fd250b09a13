"""Which calls take the kernels for short sequences, and how a bias gets its gradient."""

import pytest

from .described import A100, H100, T4, forward_plan, plans

SWIN = {"batch": 2048, "lengths": (49, 49), "heads": (4, 4), "dims": (32, 32)}
BY_HEAD = [False, True, True, True]


@pytest.mark.parametrize(
    ("change", "length_and_width"),
    [
        ({}, (64, 32)),
        ({"gpu": A100, "lengths": (16, 9), "dims": (40, 32)}, (16, 64)),
        ({"lengths": (1, 17), "dims": (72, 72)}, (32, 96)),
        ({"bias_axes": BY_HEAD}, (64, 32)),
        ({"deterministic": True}, (64, 32)),
        ({"deterministic": True, "bias_axes": BY_HEAD}, None),
        ({"lengths": (49, 65)}, None),
        ({"batch": 2}, None),
        ({"dims": (136, 128)}, None),
        ({"gpu": T4}, None),
        ({"cached": True}, None),
        ({"batch": 1, "lengths": (8000, 8000), "sequences": 1000}, (16, 32)),
        ({"batch": 1, "lengths": (8000, 49000), "sequences": 1000}, (64, 32)),
        ({"batch": 1, "lengths": (49000, 49000), "sequences": 1000, "heads": (4, 1)}, None),
        ({"batch": 1, "lengths": (65000, 65000), "sequences": 1000}, None),
    ],
)
def test_both_passes_make_the_same_choice(change, length_and_width):
    launches = [forward_plan(**SWIN | change).short]
    launches += [] if "cached" in change else [plans(**SWIN | change)[1].short]
    assert {(each.length, each.width) if each.ctas else None for each in launches} == {length_and_width}


def test_few_ctas_sum_a_bias_that_the_batch_shares():
    launch = plans(**SWIN, bias_axes=BY_HEAD, trains_bias=True)[1].short
    assert launch.sums_bias and launch.ctas % 4 == 0 and 132 <= launch.ctas <= 132 * 16


@pytest.mark.parametrize(
    ("features", "way"),
    [
        ({"bias_axes": [True] * 4, "deterministic": True}, "stored"),
        ({"bias_axes": BY_HEAD}, "summed"),
        ({"bias_axes": BY_HEAD, "deterministic": True}, "pass"),
        ({"bias_axes": BY_HEAD, "has_softcap": True}, "pass"),
        ({"bias_axes": [True, True, True, False]}, "pass"),
    ],
    ids=str,
)
def test_the_way_to_a_bias_gradient(features, way):
    shape = {"gpu": H100, "batch": 16, "general": True, **features}
    assert plans(**shape, trains_bias=True)[1].bias_gradient == way
    assert plans(**shape)[1].bias_gradient == "none"
