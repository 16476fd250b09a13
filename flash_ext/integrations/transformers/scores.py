"""The options that shape attention's scores, from the keyword arguments that a layer passes."""

from typing import Any


def score_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        "scale": kwargs.get("scaling"),
        "softcap": kwargs.get("softcap") or None,
        "sink_logits": kwargs.get("s_aux"),
    }
