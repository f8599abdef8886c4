"""From a model and some text to a plan."""

from pathlib import Path
from typing import Any

from ..data.samples import load_samples
from ..model import likeness
from ..model.checks import check_layers
from ..model.families import state_shape
from ..plan import QuantPlan
from . import paper, readout
from .passes.prefill import Prefills
from .statistics import Statistics, budgeted_part, check_budget, pivot_count, rounding_settings

__all__ = ["Statistics", "calibrate", "collect_statistics"]


def calibrate(
    model: Any,
    data: Any = None,
    *,
    tokenizer: Any = None,
    column: str | None = None,
    bits: float = 6,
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
    """Measure `model` on `data`, and return a plan for its recurrent state. The model is left as it was.

    Args:
        data: Token ids `[N, T]`, which are used as given; strings; a `datasets` dataset or its name; or a text, JSON,
            CSV or Parquet file. By default, the training split of WikiText-2.
        tokenizer: Needed for text. By default, the one saved with the model.
        column: The column of a table that holds the text or the conversations, if its name is not a usual one.
        bits: For "readout", a ceiling from 2 to 12 on all the bits that a request holds per state value. For "paper",
            the nominal 4 or 6, which leaves out scales and half of each pivot.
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
    check_budget(part, method, bits, window, pivot_count(shape, method, pivots))
    statistics = collect_statistics(
        model,
        data,
        tokenizer=tokenizer,
        column=column,
        method=method,
        basis=basis,
        pivots=pivots,
        num_samples=num_samples,
        seq_len=seq_len,
        seed=seed,
    )
    return statistics.plan(bits, window=window, equal_layers=equal_layers, tensor_parallel=tensor_parallel)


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
    """The part of `calibrate` that runs the model. `Statistics.plan` then gives a plan for any budget."""
    shape = state_shape(model.config)
    check_layers(model, shape)
    pivots = pivot_count(shape, method, pivots)
    token_ids, source, column = load_samples(model, data, tokenizer, num_samples, seq_len, seed, column=column)
    prefills = Prefills(model, shape, token_ids, seed)
    measured = paper.measure(prefills, pivots) if method == "paper" else readout.measure(prefills, basis)
    settings = {"data": source, "num_samples": len(token_ids), "seq_len": token_ids.shape[1], "seed": seed}
    if column is not None:
        settings["column"] = column
    if signs := likeness.weight_signs(model.named_modules(), shape.layers):
        settings[likeness.FIELD] = signs
    if name := model.name_or_path:  # Cards are published, so a folder's path is left out.
        settings["base_model"] = Path(name).resolve().name if Path(name).is_dir() else name
    return Statistics(shape, method, {**settings, **rounding_settings(shape, method), "pivots": pivots}, **measured)
