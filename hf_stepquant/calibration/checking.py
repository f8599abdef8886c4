"""Checking plans on the user's model, and finding the smallest that passes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from ..data.far import far_text
from ..data.passages import LENGTH, Passage, passages_of
from ..data.samples import Samples, vocabulary_of
from ..plan import QuantPlan
from ..plan.check import MAX_KL, failures, judged
from .runner import Runner

_BASELINES = {"int8": "INT8", "bf16": "BF16", "noise": "noise"}
_PLANS_A_ROUND = len(_BASELINES)  # A later round has these in the baselines' place, and so needs no more memory.
_MOST_LOGITS, _MOST_TOKENS = 2**30, 2**14  # of one pass


def check_limit(max_kl: float | None, check: bool = True) -> None:
    if max_kl is not None and not check:
        raise ValueError("max_kl is the check's limit. Leave it out, or leave the check on.")
    if max_kl is not None and not (isinstance(max_kl, int | float) and 0 < max_kl < float("inf")):
        raise ValueError(f"max_kl must be a positive number, not {max_kl!r}.")


def _batches(passages: Sequence[Passage], formats: int, vocabulary: int) -> Iterator[list[int]]:
    """The numbers of passages that can share a pass."""
    for ends, numbers in itertools.groupby(range(len(passages)), lambda number: passages[number].ends):
        rows = max(min(_MOST_LOGITS // vocabulary, _MOST_TOKENS) // (formats * ends[-1]), 1)
        while batch := list(itertools.islice(numbers, rows)):
            yield batch


def mean_divergences(
    runner: Runner, passages: Sequence[Passage], formats: Sequence[QuantPlan | str], purpose: str
) -> dict[str, tuple[int, Tensor]]:
    """For each kind of text: how many tokens were scored, and each format's mean KL from an FP32 state."""
    team, kinds = runner.team, list(dict.fromkeys(passage.kind for passage in passages))
    batches = list(_batches(passages, 1 + len(formats), vocabulary_of(runner)))[team.rank :: team.size]
    sums = torch.zeros(len(kinds), 1 + len(formats), dtype=torch.float64, device="cpu")  # the tokens, then each KL
    layers = len(batches) * len(runner.shape.layers)
    with tqdm(total=layers, desc=purpose, unit="layer", disable=team.rank > 0) as progress:
        for batch in ([passages[number] for number in numbers] for numbers in batches):
            token_ids = torch.stack([passage.token_ids for passage in batch])
            found = runner.replay(token_ids, batch[0].ends, formats, progress.update)
            for passage, each in zip(batch, found.unbind(1), strict=True):
                sums[kinds.index(passage.kind)] += torch.cat([torch.ones_like(each[:1]), each]).sum(1)
    return {kind: (int(row[0]), row[1:] / row[0]) for kind, row in zip(kinds, team.total([sums])[0], strict=True)}


def _checked(
    runner: Runner, samples: Samples, plans: Iterator[QuantPlan], max_kl: float, seed: int
) -> Iterator[QuantPlan]:
    """Each plan with its record. The first decodes beside the baselines, and the others a few at a time."""
    far = far_text("check", samples.tokenizer, vocabulary_of(runner), (1, LENGTH), seed)
    passages = [*samples.held_back, *(x for kind, rows in far.items() for x in passages_of(kind, rows))]
    texts: dict[str, dict[str, Any]] = {}
    while together := list(itertools.islice(plans, _PLANS_A_ROUND if texts else 1)):
        baselines = {} if texts else _BASELINES
        purpose = f"Checking {', '.join(f'{plan.bits_per_value:.1f}' for plan in together)} bits"
        found = mean_divergences(runner, passages, [*baselines.values(), *together], purpose)
        for kind, (tokens, figures) in found.items():
            texts.setdefault(kind, {"kind": kind, "tokens": tokens, **dict(zip(baselines, figures, strict=False))})
        for place, plan in enumerate(together, len(baselines)):
            yield plan.with_check(judged([{**texts[kind], "kl": x[place]} for kind, (_, x) in found.items()], max_kl))


def _distinct(plans: Iterator[QuantPlan]) -> Iterator[QuantPlan]:
    """An engine's plans fill its blocks, so neighbouring budgets can give the same one."""
    return (plan for plan, _ in itertools.groupby(plans))


def checked_plan(
    runner: Runner,
    samples: Samples,
    plan_at: Callable[[float], QuantPlan],
    budgets: Sequence[float],
    is_named: bool,
    max_kl: float | None,
    seed: int,
) -> QuantPlan:
    """The plan of the first budget that passes, with its record. A budget that `is_named` is kept even if it fails."""
    for plan in _checked(runner, samples, _distinct(map(plan_at, budgets)), max_kl or MAX_KL, seed):
        if (check := plan.check or {})["passed"]:
            return plan
    if not is_named:
        raise ValueError(
            f"No budget from {budgets[0]:g} to {budgets[-1]:g} bits passes the check. At {plan.bits_per_value:.1f} "
            f"bits, {failures(check)}. Calibrate on more varied text, raise the limit on KL, or name a budget to keep."
        )
    return plan
