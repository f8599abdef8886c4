"""The statistics and the allocation of STEPQuant (Yao et al., arXiv 2609.38169), as published."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_stepquant_kernels import PIVOT, WIDTHS, build_layout, round_trip

from ..plan import StateShape
from .allocation import allocate_by_multiplier, allocate_exactly
from .passes.prefill import Prefills
from .passes.tracing import Trace

HORIZON = 2048
# The widths on offer at each nominal budget.
CHOICES = {4: WIDTHS, 6: WIDTHS[1:]}
PIVOT_COST = 8  # The paper counts an FP16 pivot as 8 bits.


def unit_count(shape: StateShape) -> int:
    """A unit gets one width. It is a head in GDN and a key row in KDA."""
    return shape.rows if shape.geometry.row_gate else shape.rows // shape.geometry.key_dim


def default_pivots(shape: StateShape) -> int:
    """The paper keeps 512 of 81,920 KDA rows in FP16, and 32 of 2,304 GDN heads."""
    return round((512 / 81920 if shape.geometry.row_gate else 32 / 2304) * unit_count(shape))


def lifetime(log_retention: Tensor) -> Tensor:
    """`Σ exp(2 j ℓ)` over the horizon."""
    ratio = (2 * HORIZON * log_retention).expm1() / (2 * log_retention).expm1()
    return torch.where(log_retention == 0, HORIZON, ratio)


def row_impact(energy: Tensor) -> Tensor:
    """`w` from `ω`: its eighth root, over the head's geometric mean."""
    logarithm = energy.clamp(min=1e-20).log() / 8
    return (logarithm - logarithm.mean(-1, keepdim=True)).exp().float()


def measure(prefills: Prefills, pivots: int) -> dict[str, Tensor]:
    """The tensors of a `Statistics`."""
    energy, log_retention = (x / len(prefills.token_ids) for x in prefills.summed("row impact", _gates))
    impact, weight = row_impact(energy), lifetime(log_retention)
    floor = prefills.zeros().long()
    if prefills.shape.geometry.row_gate and pivots:
        errors = _measure_errors(prefills, "pivots", (WIDTHS[-1], PIVOT), impact, floor)
        floor.view(-1)[_largest(weight * (errors[..., 0] - errors[..., 1]), pivots)] = PIVOT
    distortion = _measure_errors(prefills, "distortion", WIDTHS, impact, floor)
    return {"impact": impact, "lifetime": weight, "distortion": distortion, "pivot_rows": floor == PIVOT}


def _gates(trace: Trace) -> list[Tensor]:
    """`ω = E[(Aᵀq)²]` and the mean log retention, for each row."""
    geometry, log_decay = trace.geometry, trace.log_decay.float()
    sharers = geometry.value_heads // geometry.key_heads
    query, key = (trace.as_used(x).repeat_interleave(sharers, dim=1) for x in (trace.query, trace.key))
    read = log_decay.exp() * (query - trace.erased * (query * key).sum(-1, keepdim=True) * key)
    return [read.square().mean(0) * geometry.query_scale**2, log_decay.mean(0).expand_as(read[0])]


def _errors(widths: Sequence[int], impact: Tensor, floor: Tensor, trace: Trace) -> list[Tensor]:
    """`floor` gives some rows a least width, which is how pivots stay out of the fit."""

    def at(width: int) -> Tensor:
        bits = trace.own(floor).clamp(min=width)
        layout = build_layout(trace.geometry, bits, trace.own(impact), method="paper").to(trace.size.device)
        return trace.summed(lambda state: (round_trip(state[None], layout)[0] - state).square().mean(-1))

    return [torch.stack(list(map(at, widths)), dim=-1)]


def _measure_errors(prefills: Prefills, purpose: str, widths: Sequence[int], impact: Tensor, floor: Tensor) -> Tensor:
    """Each row's mean squared error over the sampled states, at each of `widths`."""
    terms = functools.partial(_errors, widths, impact, floor)
    return prefills.summed(purpose, terms, only_states=True)[0] / prefills.num_states


def _largest(values: Tensor, count: int) -> Tensor:
    return values.flatten().argsort(descending=True, stable=True)[:count]


def check_budget(shape: StateShape, bits: float, window: int | None, pivots: int) -> None:
    if bits not in tuple(CHOICES):
        raise ValueError(f"The paper's method has nominal budgets of 4 and 6 bits, not {bits!r}. Use one of those.")
    if window not in (None, 1):
        raise ValueError("The paper's method rounds after every token. Leave out window, or use method='readout'.")
    least = CHOICES[int(bits)][0]
    most = unit_count(shape) * (int(bits) - least) // (PIVOT_COST - least)
    if pivots > most:
        raise ValueError(f"A budget of {bits} bits cannot be met with {pivots} pivots. Ask for at most {most}.")


def allocate(
    shape: StateShape, bits: int, pivots: int, impact: Tensor, weight: Tensor, distortion: Tensor, pivot_rows: Tensor
) -> Tensor:
    """Each row's width. KDA's pivots were chosen while measuring; GDN's depend on the budget."""
    choices, by_head = CHOICES[bits], not shape.geometry.row_gate
    costs = (weight[..., None] * distortion)[..., -len(choices) :]
    costs = (costs * impact[..., None].square()).mean(2).flatten(0, 1) if by_head else costs.flatten(0, 2)

    def widths_around(is_pivot: Tensor) -> Tensor:
        count = int(is_pivot.sum())
        steps = (bits * len(costs) - PIVOT_COST * count - choices[0] * (len(costs) - count)) // 2
        widths = torch.full_like(is_pivot, PIVOT, dtype=torch.int64)
        widths[~is_pivot] = choices[0] + 2 * (allocate_exactly if by_head else allocate_by_multiplier)(
            costs[~is_pivot], steps
        )
        return widths

    if not by_head:
        return widths_around(pivot_rows.flatten()).view(shape.row_shape)
    is_pivot = costs.new_zeros(len(costs), dtype=torch.bool)
    remaining = costs.gather(1, (widths_around(is_pivot)[:, None] - choices[0]) // 2)
    is_pivot[_largest(remaining, pivots)] = True
    return widths_around(is_pivot).view(*shape.row_shape[:2], 1).expand(shape.row_shape)
