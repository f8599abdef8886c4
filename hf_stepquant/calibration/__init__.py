"""From a model and some text to a plan."""

import functools
import logging
from pathlib import Path
from typing import Any

from ..data.far import far_samples
from ..data.samples import Samples, calibration_samples, vocabulary_of
from ..model import likeness
from ..model.checks import check_layers
from ..model.families import state_shape
from ..plan import QuantPlan
from ..plan.check import has_failed, verdict
from . import paper, readout
from .checking import check_limit, checked_plan
from .passes.prefill import Prefills
from .runner import Runner
from .statistics import Statistics, budgeted_part, budgets_to_try, pivot_count, rounding_settings

__all__ = ["Statistics", "calibrate", "collect_statistics"]

logger = logging.getLogger("hf_stepquant")


def calibrate(
    model: Any,
    data: Any = None,
    *,
    tokenizer: Any = None,
    column: str | None = None,
    bits: float | None = None,
    check: bool = True,
    max_kl: float | None = None,
    method: str = "readout",
    window: int | None = None,
    equal_layers: bool = False,
    tensor_parallel: int | None = None,
    basis: bool = True,
    pivots: int | None = None,
    num_samples: int = 32,
    seq_len: int = 2048,
    seed: int = 0,
) -> QuantPlan:
    """Measure `model` on `data`, and return a checked plan for its recurrent state. The model is left as it was.

    Args:
        data: Token ids `[N, T]`; strings; a `datasets` dataset or its name; or a text, JSON, CSV or Parquet file. By
            default, the training split of WikiText-2. A little is held back for the check.
        tokenizer: Needed for text. By default, the one saved with the model.
        column: The column of a table that holds the text or the conversations, if its name is not a usual one.
        bits: For "readout", a ceiling from 2 to 12 on all the bits that a request holds per state value. For "paper",
            the nominal 4 or 6, which leaves out scales and half of each pivot. By default, the smallest from 6 up that
            passes the check, or a ValueError if none does. A budget that is named is kept, with a warning if it fails.
        check: Decode the plan beside FP32, BF16 and INT8 states, and keep the verdict in `plan.check`. Without it, or
            with "paper", the default budget is 6.
        max_kl: The most KL that passes on `data`, in nats a token. By default 0.001.
        method: "readout", or "paper" for STEPQuant as published.
        window: Round once in this many tokens. By default the best for the budget; always 1 for "paper".
        equal_layers: Make every layer meet the budget by itself, for vLLM, which gives them all one page size.
        tensor_parallel: With `equal_layers`, each of this many processes' shares of a layer meets it too, and so do
            those of any count that divides it. By default 8, or the largest of 4, 2 and 1 that divides the key heads.
        basis: Let "readout" hold a GDN or Mamba2 state in a calibrated basis. It lowers the error, and costs some time
            a token and memory that all requests share. Turn it off to serve only a few requests at once.
        pivots: For "paper", how many heads (GDN) or key rows (KDA) stay in FP16. By default, the paper's share.
        num_samples, seq_len: How many segments of how many tokens to take from text.
        seed: Picks the segments, the sampled states and the random signs.
    """
    shape = state_shape(model.config)
    part = budgeted_part(shape, method, equal_layers, tensor_parallel)
    budgets = budgets_to_try(part, method, bits, window, pivot_count(shape, method, pivots))
    check_limit(max_kl, check)
    check_layers(model, shape)
    if check and model.get_output_embeddings() is None:
        raise ValueError("The check needs a model that predicts tokens. Load it with its head, or pass check=False.")
    samples = calibration_samples(model, data, tokenizer, column, num_samples, seq_len, seed)
    statistics = measure(runner := Runner(model), samples, method, basis, pivots, seed)
    plan_at = functools.partial(
        statistics.plan, window=window, equal_layers=equal_layers, tensor_parallel=tensor_parallel
    )
    if not check:
        return plan_at(budgets[0])
    plan = checked_plan(runner, samples, plan_at, budgets, bits is not None or method == "paper", max_kl, seed)
    if has_failed(plan.check):
        logger.warning(
            "%s With the default method and no budget, calibrate finds one that passes.", verdict(plan.check)
        )
    return plan


def collect_statistics(
    model: Any,
    data: Any = None,
    *,
    tokenizer: Any = None,
    column: str | None = None,
    method: str = "readout",
    basis: bool = True,
    pivots: int | None = None,
    num_samples: int = 32,
    seq_len: int = 2048,
    seed: int = 0,
) -> Statistics:
    """The part of `calibrate` that measures the model. `Statistics.plan` then gives a plan for any budget."""
    check_layers(model, shape := state_shape(model.config))
    pivot_count(shape, method, pivots)
    samples = calibration_samples(model, data, tokenizer, column, num_samples, seq_len, seed)
    return measure(Runner(model), samples, method, basis, pivots, seed)


def measure(runner: Runner, samples: Samples, method: str, basis: bool, pivots: int | None, seed: int) -> Statistics:
    shape = runner.shape
    own, pivots = Prefills(runner, samples.token_ids, seed), pivot_count(shape, method, pivots)
    if method == "paper":
        measured: dict[str, Any] = paper.measure(own, pivots)
    else:
        far = far_samples(samples.tokenizer, vocabulary_of(runner), samples.token_ids.shape, seed)
        measured = readout.measure(own, Prefills(runner, far, seed, title="Far text"), basis)
    settings = {"data": samples.source, "num_samples": len(samples.token_ids), "seq_len": samples.length, "seed": seed}
    if samples.column is not None:
        settings["column"] = samples.column
    if signs := runner.weight_signs():
        settings[likeness.FIELD] = signs
    if name := runner.name:  # Cards are published, so a folder's path is left out.
        settings["base_model"] = Path(name).resolve().name if Path(name).is_dir() else name
    return Statistics(shape, method, {**settings, **rounding_settings(shape, method), "pivots": pivots}, **measured)
