"""The record of a plan's check: the KL of each kind of text, and the rule that turns those into a verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

MAX_KL = 0.001
# The plan's KL from an FP32 state, that of the two plain formats, and the model's own noise.
FIGURES = {"kl": "This plan", "int8": "INT8", "bf16": "BF16", "noise": "Noise"}


def judged(texts: Sequence[Mapping[str, Any]], max_kl: float) -> dict[str, Any]:
    """The record for texts that each have a `kind`, a count of `tokens`, and `FIGURES`. The first is the user's own.

    A text passes if the plan is no worse than INT8 there. The user's own must also be under `max_kl`.
    """
    records: list[dict[str, Any]] = []
    for text in texts:
        figures = {name: float(text[name]) for name in FIGURES}
        bound = figures["int8"] if records else min(float(max_kl), figures["int8"])
        passed = figures["kl"] - figures["noise"] <= bound
        kind = "".join(filter(str.isprintable, str(text["kind"])))[:60]  # It comes from a file, and goes into logs.
        records.append({"kind": kind, "tokens": int(text["tokens"]), **figures, "passed": passed})
    if not records:
        raise ValueError("a check must have a text")
    return {"passed": all(text["passed"] for text in records), "max_kl": float(max_kl), "texts": records}


def has_failed(check: Mapping[str, Any] | None) -> bool:
    return check is not None and not check["passed"]


def failures(check: Mapping[str, Any]) -> str:
    def reason(text: Mapping[str, Any]) -> str:
        is_over_limit = text == check["texts"][0] and check["max_kl"] < text["int8"]
        bound = f"the limit of {check['max_kl']:g}" if is_over_limit else f"INT8's {text['int8']:.1e}"
        return f"{text['kl']:.1e} on {text['kind']}, against {bound}"

    failed = [text for text in check["texts"] if not text["passed"]]
    return f"its KL is {reason(failed[0])}" + f", and {len(failed) - 1} more kinds of text fail" * (len(failed) > 1)


def verdict(check: Mapping[str, Any] | None) -> str:
    """One sentence, for a log, a card or a terminal."""
    if check is None:
        return "The plan was never checked."
    if not check["passed"]:
        return f"The plan FAILED its check: {failures(check)}."
    own, others = check["texts"][0], len(check["texts"]) - 1
    return f"The plan passed its check, with a KL of {own['kl']:.1e} on {own['kind']}, and on {others} other kinds."
