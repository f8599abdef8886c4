"""Whether a model still finds a value that it saw long ago. A mean KL on prose can hide the loss of one fact."""

import os
from collections.abc import Mapping
from typing import Any

from ..cache import plan_for
from ..data.samples import load_samples
from ..data.tokenizer import saved_tokenizer
from ..model.checks import check_layers
from ..plan import QuantPlan
from .contenders import rivals, under_test
from .lockstep import score
from .probes import make_probes, word_ids

MAX_LENGTH = 2**20
_PROMPT_LENGTH = 2
_NEAREST_BIN = 32
_FAILING = 0.5


def evaluate_recall(
    model: Any,
    *,
    plan: QuantPlan | str | os.PathLike[str] | None = None,
    attention: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    baselines: bool = True,
    sweep: bool = False,
    calibration_data: Any = None,
    num_samples: int = 8,
    length: int = 4096,
    batch_size: int = 4,
    seed: int = 0,
) -> dict[str, Any]:
    """Decode probes of `length` tokens one token at a time, and give the share of values recalled at each distance.

    The other arguments are those of `evaluate_plan`. By default, other plans are calibrated on further probes.
    """
    plan, tokenizer = plan_for(model, plan), tokenizer or saved_tokenizer(model)
    check_layers(model, plan.shape)
    if batch_size < 1 or num_samples < 1 or length > MAX_LENGTH:
        raise ValueError(f"batch_size and num_samples must be positive, and length at most {MAX_LENGTH:,}.")
    words = word_ids(tokenizer)
    token_ids, distances = make_probes(words, num_samples, length, seed)
    contenders = under_test(plan, attention)
    if baselines or sweep:
        if calibration_data is None:
            calibration_ids = make_probes(words, num_samples, length, seed + 1).token_ids
        else:
            calibration_ids = load_samples(model, calibration_data, tokenizer, num_samples, length, seed).token_ids
        contenders += rivals(model, plan, calibration_ids, baselines, sweep, seed)

    top_tokens = score(model, token_ids, contenders, _PROMPT_LENGTH, batch_size).top_tokens
    distances = distances[:, _PROMPT_LENGTH:-1]
    recalled = (top_tokens == token_ids[:, _PROMPT_LENGTH + 1 :])[:, distances > 0].double()
    bins = 2 ** distances[distances > 0].clamp(min=_NEAREST_BIN).double().log2().ceil().long()
    ends, counts = (x.tolist() for x in bins.unique(return_counts=True))
    states = [
        {
            **contender.describe(),
            "recall": float(hits.mean()),
            "by_distance": [float(hits[bins == end].mean()) for end in ends],
        }
        for contender, hits in zip(contenders, recalled, strict=True)
    ]
    warnings = []
    if failing := [end for end, share in zip(ends, states[0]["by_distance"], strict=True) if share < _FAILING]:
        warnings.append(
            f"Even with an FP32 state, the model recalls under {_FAILING:.0%} at distances up to "
            f"{', '.join(map(str, failing))}. Those columns say little about the plan."
        )
    report = {"sequences": num_samples, "length": token_ids.shape[1], "distances": ends, "probes": counts}
    return {**report, "states": states, "warnings": warnings}
