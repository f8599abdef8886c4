"""The state formats in a comparison: plans, and the baselines and ablations of the STEPQuant paper."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_stepquant_kernels import PIVOT

from ..calibration import Statistics, collect_statistics
from ..calibration.passes.rounding import round_integers
from ..layers.attention import attention_options
from ..plan import QuantPlan, StateShape
from ..plan.budget import least_nbytes
from .baselines import round_dual_scale, round_mixed_rows
from .side_by_side import StateFormat

SWEEP_BITS = (2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 10)


class Contender(NamedTuple):
    """A state format. `bits` counts all that it would store. `budget` is the `bits` argument that makes its plan."""

    name: str
    group: str
    bits: float
    simulated: bool
    format: StateFormat
    budget: float | None = None
    attention: Mapping[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "format"}


FP32 = Contender("FP32", "exact", 32, False, lambda state, _: state)


def packed(name: str, group: str, plan: QuantPlan, budget: float | None = None) -> Contender:
    return Contender(name, group, plan.bits_per_value, False, plan, budget)


def under_test(plan: QuantPlan, attention: Mapping[str, Any] | None) -> list[Contender]:
    """FP32 and the plan. With quantised attention, also that alone, and both together."""
    ours = packed("this plan", "plan", plan)
    if attention is None:
        return [FP32, ours]
    both: dict[str, Any] = {"group": "attention", "attention": attention_options(attention)}
    return [FP32, ours, FP32._replace(name="attention alone", **both), ours._replace(name="plan and attention", **both)]


def _simulated(name: str, group: str, bits: float, rounding: Callable[[Tensor, int], Tensor]) -> Contender:
    return Contender(name, group, bits, True, rounding)


def plain_formats(shape: StateShape) -> list[Contender]:
    geometry = shape.geometry

    def integer(bits: int) -> Contender:
        stored = bits + 16 / (geometry.key_dim if geometry.traits.transposed else geometry.value_dim)
        return _simulated(f"INT{bits}", "integer", stored, lambda state, _: round_integers(state, geometry, bits))

    floats = [_simulated("BF16", "float", 16, lambda state, _: state.bfloat16().float())]
    if not geometry.traits.erases:  # Mamba2 models are often served with it.
        floats.append(_simulated("FP16", "float", 16, lambda state, _: state.half().float()))
    return [*floats, *map(integer, (8, 6, 4))]


def paper_plan(statistics: Statistics, nominal: int) -> Contender:
    return packed(f"paper, nominal {nominal}", "paper", statistics.plan(nominal), nominal)


def readout_plans(statistics: Statistics) -> list[Contender]:
    """Every budget of the sweep that the geometry can meet."""
    least = 8 * least_nbytes(statistics.shape, 1, width=1) / statistics.shape.values
    return [
        packed(f"readout, {bits} bits", "readout", statistics.plan(bits), bits) for bits in SWEEP_BITS if bits >= least
    ]


def ablations(model: Any, token_ids: Tensor, statistics: Statistics, nominal: int) -> list[Contender]:
    """The paper's method with parts taken away. `statistics` are that method's, from `token_ids`."""
    shape, geometry = statistics.shape, statistics.shape.geometry
    widths = {index: layer.bits for index, layer in statistics.plan(nominal).layers.items()}
    rows = torch.stack(list(widths.values()))
    temporal_bits = float((rows + (rows != PIVOT) * 16 / geometry.value_dim).mean())
    spatial = QuantPlan.build(shape, torch.full_like(rows, nominal), statistics.impact, method="paper")
    if statistics.pivot_rows.any():  # These rows were left out of the fit that was measured.
        statistics = collect_statistics(model, token_ids, method="paper", pivots=0, seed=statistics.settings["seed"])
    no_pivots = replace(statistics, settings={**statistics.settings, "pivots": 0}).plan(nominal)
    dual_bits = nominal + 16 / geometry.key_dim + 16 / geometry.value_dim
    return [
        _simulated("DSQ", "ablation", dual_bits, lambda state, _: round_dual_scale(state, nominal)),
        packed("spatial only", "ablation", spatial),
        _simulated("temporal only", "ablation", temporal_bits, lambda state, i: round_mixed_rows(state, widths[i])),
        packed("no pivots", "ablation", no_pivots),
    ]


def rivals(model: Any, plan: QuantPlan, token_ids: Tensor, baselines: bool, sweep: bool, seed: int) -> list[Contender]:
    nominal = 6 if plan.bits_per_value >= 5 else 4
    paper = collect_statistics(model, token_ids, method="paper", seed=seed)
    found = readout_plans(collect_statistics(model, token_ids, seed=seed)) if sweep else []
    found += [paper_plan(paper, budget) for budget in ((4, 6) if sweep else (nominal,))]
    if baselines:
        found += [*plain_formats(plan.shape), *ablations(model, token_ids, paper, nominal)]
    return found
