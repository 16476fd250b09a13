from pathlib import Path

import pytest

from .describe import describe, interface

PROMISED = Path(__file__).with_name("promised.txt")
ADVICE = """
The public interface differs from tests/interface/promised.txt.
What was released stays. A line may change only to gain a keyword-only argument or a last field, with a
default. For such a change or a new line, run this and commit the result:
    python -m tests.interface.describe > tests/interface/promised.txt
"""


def differences(promised, present):
    lost = [f"promised: {line}" for line in promised if line not in present]
    return lost + [f"     new: {line}" for line in present if line not in promised]


def test_signatures_are_as_promised():
    pytest.importorskip("diffusers")
    changed = differences(PROMISED.read_text().splitlines(), interface())
    assert not changed, "\n".join([ADVICE, *changed])


@pytest.mark.parametrize(
    "changed",
    [
        lambda y, eps=1e-6, *, kind="rms": None,
        lambda x, eps=1e-5, *, kind="rms": None,
        lambda x, eps=1e-6, kind="rms": None,
        lambda x, *, eps=1e-6, kind="rms": None,
    ],
    ids=["name", "default", "positional", "keyword-only"],
)
def test_a_changed_signature_is_noticed(changed):
    promised = describe("norm", lambda x, eps=1e-6, *, kind="rms": None)
    lost, _new = differences(promised, describe("norm", changed))
    assert lost == "promised: norm(x, eps=1e-06, *, kind='rms')"
