"""Huge logits, for any shape."""

import torch

from .harness import assert_meet_rule, check, expectations, make_dout, run


def check_huge_logits_that_differ(function, q, k, v, sign, backward):
    """Scores are small integers times a huge scale, so each row's weight is shared among exact ties."""
    q, k = (q > 0.5).to(q.dtype), (k > 0.5).to(q.dtype) * sign
    scale = 256.0 if q.dtype == torch.float16 else 2.0**40
    check(q, k, v, backward, function=function, causal=True, scale=scale)


def check_huge_logits_that_are_equal(function, q, k, v, sign, backward):
    """Rows are uniform. One fp32 log-sum-exp would lose log(n) here, and backward its weights."""
    size = 3000.0 if q.dtype == torch.float16 else 3e12
    q.zero_()[..., 0], k[..., 0] = size, 0.0
    dout = make_dout(q, v) if backward else None
    # Softmax ignores an offset that all keys share, so the expected values come from keys without it.
    exact, yardstick = expectations(q, k, v, dout, causal=True)
    k[..., 0] = sign * size
    exact["lse"] += (q[0, 0, 0, 0].double() * k[0, 0, 0, 0].double()) * q.shape[3] ** -0.5

    results = run(q, k, v, dout, function=function, causal=True, poison=True)
    if backward:
        assert results["dq"].isfinite().all()
        results["dq"][..., 0] = 0  # The rounding of dS times the offset, which the yardstick here lacks.
    assert_meet_rule(results, exact, yardstick)
