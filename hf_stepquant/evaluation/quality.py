"""How far a plan moves a model's predictions, beside other formats and budgets."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..cache import plan_for
from ..calibration.checking import mean_divergences
from ..calibration.runner import Runner
from ..data.passages import passages_of
from ..data.rows import WIKITEXT
from ..data.samples import holds_token_ids, load_samples
from ..model.checks import check_layers
from ..plan import QuantPlan
from .contenders import Contender, packed, rivals, under_test
from .lockstep import Scores, score

WIKITEXT_TEST = ":".join((*WIKITEXT, "test"))
_DRIFT_BINS = 32
_WORST_SHARE = 0.01


def evaluate_plan(
    model: Any,
    data: Any = None,
    *,
    plan: QuantPlan | str | os.PathLike[str] | None = None,
    attention: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    column: str | None = None,
    baselines: bool = True,
    sweep: bool = False,
    max_kl: float | None = None,
    sweep_plans: Sequence[QuantPlan] | None = None,
    calibration_data: Any = None,
    num_samples: int = 8,
    seq_len: int = 1024,
    prompt_length: int = 64,
    batch_size: int = 4,
    seed: int = 0,
) -> dict[str, Any]:
    """Decode `data` token by token with the FP32 state and with the plan, and return a report that is fit for JSON.

    Args:
        data, column: As for `calibrate`. By default, the test split of WikiText-2.
        plan: By default the model's own, or 8-bit codes if it has none.
        attention: As for the cache. The report then gives what it costs alone, and together with the plan.
        baselines: Also measure the paper's method, baselines and ablations, at the nominal budget nearest the plan's.
        sweep: Also measure both methods over their budgets.
        max_kl: Say whether the plan's mean KL is at most this, beyond the model's own noise, and name the smallest
            budget of the sweep whose KL is. For a plan that fails, only a larger one is named. Implies `sweep`.
        sweep_plans: The plans to sweep, in the place of those that would be calibrated here.
        calibration_data: What those other plans are calibrated on. By default, further segments of `data`.
        prompt_length: How many tokens of each segment are read at once, before decoding starts.
        batch_size: Segments decoded together. The model's batch has a row for each of them in each format.
    """
    plan, sweep = plan_for(model, plan), sweep or max_kl is not None
    check_layers(model, plan.shape)
    if batch_size < 1 or prompt_length < 1 or (max_kl is not None and not max_kl > 0):
        raise ValueError("batch_size, prompt_length and max_kl must be positive.")
    data, sweep = WIKITEXT_TEST if data is None else data, sweep and sweep_plans is None
    calibrates = baselines or sweep
    shared = calibrates and calibration_data is None
    if not holds_token_ids(data):
        check_prompt_length(seq_len, prompt_length)
    samples = load_samples(model, data, tokenizer, num_samples, seq_len, seed, 1 + shared, column)
    token_ids, source, column = samples[:3]
    check_prompt_length(token_ids.shape[1], prompt_length)

    contenders = under_test(plan, attention)
    budgets = {each.calibration["bits"]: each for each in sweep_plans or ()}
    contenders += [packed(f"readout, {bits:g} bits", "readout", each, bits) for bits, each in budgets.items()]
    if shared:
        if len(token_ids) < 2:
            raise ValueError("One row cannot both calibrate and test. Pass more rows, or calibration_data.")
        token_ids, calibration_ids = token_ids.chunk(2)
    elif calibrates:
        calibration_ids = load_samples(model, calibration_data, tokenizer, num_samples, seq_len, seed).token_ids
    if calibrates:
        contenders += rivals(model, plan, calibration_ids, baselines, sweep, seed)
    states = _summarise(contenders, score(model, token_ids, contenders, prompt_length, batch_size))

    steps, warnings = token_ids.shape[1] - prompt_length - 1, []
    if source == plan.calibration.get("data") and source not in ("token ids", "strings", "a dataset"):
        warnings.append(f"The plan was calibrated on {source} too. Other text gives a fairer figure.")
    report = {"data": source, "sequences": len(token_ids), "prompt_length": prompt_length, "steps": steps}
    report |= {"column": column, "states": states, "warnings": warnings}
    if max_kl is not None:
        ((_, (noise,)),) = mean_divergences(
            Runner(model), passages_of("", token_ids), ["noise"], "Measuring noise"
        ).values()
        passed = states[1]["kl"]["value"] - float(noise) <= max_kl
        offered = (state for state in states if state["budget"] and (not budgets or state["group"] == "readout"))
        within = [state for state in offered if state["kl"]["value"] - noise <= max_kl]
        within = [state for state in within if passed or state["bits"] > plan.bits_per_value]
        report |= {"max_kl": max_kl, "noise": float(noise), "passed": passed}
        report["smallest"] = min(within, key=lambda state: state["bits"], default=None)
    return report


def check_prompt_length(seq_len: int, prompt_length: int) -> None:
    if seq_len < prompt_length + 2:
        raise ValueError(
            f"Segments of {seq_len} tokens leave nothing to decode after a prompt of {prompt_length}. "
            "Use longer segments, or a shorter prompt."
        )


def _summarise(contenders: Sequence[Contender], scores: Scores) -> list[dict[str, Any]]:
    from .metrics import KLDivergence, Perplexity, TopTokenAgreement

    kl, perplexity, agreement = KLDivergence(), Perplexity(), TopTokenAgreement()
    steps, exact = scores.losses.shape[-1], perplexity.compute(losses=scores.losses[0].tolist())["value"]

    def summary(divergences: Tensor, losses: Tensor, top: Tensor) -> dict[str, Any]:
        # Each figure is a difference from FP32 on the same tokens, so the variation between texts stays out of the
        # intervals.
        ratio = perplexity.compute(losses=(losses - scores.losses[0]).tolist())
        interval = ratio["interval"] and [exact * end for end in ratio["interval"]]
        worst = divergences.flatten().topk(math.ceil(_WORST_SHARE * divergences.numel())).values
        return {
            "kl": kl.compute(divergences=divergences.tolist()),
            "worst_kl": {"percent": float(worst.mean()), "token": float(worst[0])},
            "perplexity": {"value": exact * ratio["value"], "interval": interval},
            "perplexity_ratio": ratio,
            "agreement": agreement.compute(predictions=top.tolist(), references=scores.top_tokens[0].tolist()),
            "drift": [float(part.mean()) for part in divergences.tensor_split(min(_DRIFT_BINS, steps), dim=1)],
        }

    return [contender.describe() | summary(*each) for contender, *each in zip(contenders, *scores, strict=True)]
