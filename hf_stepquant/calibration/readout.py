"""The readout method's statistics and allocation: each row is weighed by what its error does to later outputs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_stepquant_kernels import WIDTHS

from ..budget import least_nbytes
from ..seam import Trace
from ..shape import StateShape
from .allocation import allocate_by_multiplier
from .paper import lifetime
from .prefill import Prefills, RowErrors

MIN_BITS, MAX_BITS = 3, 10
WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16)
# A page with no window has no FP32 decay, so a quiet head loses a slow one. Where a window fits, it is given up only
# if the heads are so small that it takes more than this many bits a value, and then only for half the error.
_CHEAP_WINDOW_BITS = 1
_WINDOWLESS_GAIN = 0.5
PROBES = 16
# Layers wait, up to this many bytes of their inputs, so that one backward sweep serves them all.
_WAITING_NBYTES = 2**30
_BLOCK = 32
_RMS_EPS = 1e-6


def measure(prefills: Prefills) -> dict[str, Tensor]:
    """The tensors of a `Statistics`."""
    errors, weight, log_retention = RowErrors(prefills, "readout", WIDTHS), prefills.zeros(), prefills.zeros()
    samples, length = prefills.token_ids.shape
    waiting: list[Trace] = []

    def sweep() -> None:
        signs = np.random.default_rng([prefills.seed, sample]).choice([-1.0, 1.0], (length, PROBES))
        weight[[trace.layer for trace in waiting]] += row_weights(waiting, torch.from_numpy(signs).float()).cpu()
        waiting.clear()

    def visit(trace: Trace) -> None:
        errors.add(trace)
        log_retention[trace.layer] += trace.log_decay.float().mean(0).cpu()
        nbytes = trace.query.nbytes + trace.key.nbytes + trace.log_decay.nbytes
        if waiting and (waiting[0].key.device != trace.key.device or len(waiting) * nbytes >= _WAITING_NBYTES):
            sweep()
        # q and k are views of a larger tensor, and only the output's size matters from here on.
        size = trace.output.float().square().mean(-1, keepdim=True).sqrt()
        waiting.append(trace._replace(query=trace.query.clone(), key=trace.key.clone(), output=size, states=[]))

    for sample in prefills.samples("row weights and distortion"):
        prefills.run(sample, visit, states=True)
        sweep()
    return {
        "impact": (prefills.team.total(weight) / samples).clamp(1e-30, 1e30).float(),
        "lifetime": lifetime(prefills.team.total(log_retention) / samples),
        "distortion": errors.mean(),
        "pivot_rows": prefills.zeros().bool(),
    }


def row_weights(traces: Sequence[Trace], signs: Tensor) -> Tensor:
    """`[layers, Hv, K]`: the mean of `λ²` over positions and over the `[T, probes]` sign probes `ξ`, where

        λ ← Aₜᵀ (λ + ξₜ qₜ / rms(yₜ))

    runs backwards in time. An RMSNorm follows each head, so only error relative to the output counts.

    A head whose outputs lie under the norm's epsilon comes out of it small, and the model has learned to amplify it
    later. Each head is therefore weighed as if the norm had brought its mean square to 1.
    """
    length, heads = traces[0].beta.shape[:2]
    key_heads, key_dim = traces[0].key.shape[1:]
    signs = signs.to(traces[0].key.device)[..., None]
    adjoint = signs.new_zeros(len(traces), heads, signs.shape[1], key_dim)
    total = torch.zeros_like(adjoint)
    for start in reversed(range(0, length, _BLOCK)):
        query, key, log_decay, beta, output = (
            torch.stack([getattr(trace, name)[start : start + _BLOCK] for trace in traces], 1).float()[..., None, :]
            for name in ("query", "key", "log_decay", "beta", "output")
        )
        query, key = (traces[0].as_used(x).repeat_interleave(heads // key_heads, dim=2) for x in (query, key))
        query = query * (key_dim * (output.square().mean(-1, keepdim=True) + _RMS_EPS)).rsqrt()
        steps = zip(signs[start : start + _BLOCK], query, key.mT, -beta * key, log_decay.exp(), strict=True)
        for sign, probe, column, erased, decay in reversed(list(steps)):
            adjoint.addcmul_(sign, probe)
            adjoint.addcmul_(adjoint @ column, erased).mul_(decay)
            total.addcmul_(adjoint, adjoint)
    power = torch.stack([trace.output.float().square().mean(-1, keepdim=True) for trace in traces])
    return total.mean(-2) / length / (power / (power + _RMS_EPS)).mean(1).clamp(min=1e-6)


def _spare_steps(shape: StateShape, bits: float, window: int) -> int:
    """How many times the budget lets a row grow by 2 bits. Negative if it cannot be met."""
    spare = math.floor(bits * shape.values / 8) - least_nbytes(shape, window)
    step_nbytes = 2 * shape.geometry.bit_nbytes
    padding = len(shape.layers) * (step_nbytes % 4)  # A page is rounded up to 4 bytes.
    return spare if spare < 0 else max(spare - padding, 0) // step_nbytes


def check_budget(shape: StateShape, bits: float, window: int | None) -> None:
    if not isinstance(bits, int | float | np.number) or not MIN_BITS <= bits <= MAX_BITS:
        raise ValueError(f"A budget of {bits!r} bits cannot be met. bits must be from {MIN_BITS} to {MAX_BITS}.")
    if _spare_steps(shape, bits, 1 if window is None else window) < 0:
        least = math.ceil(800 * least_nbytes(shape, window or 1) / shape.values) / 100
        raise ValueError(
            f"A budget of {bits} bits cannot be met: with a window of {window or 1}, 2-bit codes and their scales "
            f"already take {least} bits a value. Raise bits{', or shorten the window' if (window or 1) > 1 else ''}."
        )


def _candidate_windows(shape: StateShape, bits: float) -> tuple[int, ...]:
    cheap = 8 * (least_nbytes(shape, 2) - least_nbytes(shape, 1)) <= _CHEAP_WINDOW_BITS * shape.values
    return WINDOWS[1:] if cheap and _spare_steps(shape, bits, 2) >= 0 else WINDOWS


def allocate(
    shape: StateShape, bits: float, window: int | None, impact: Tensor, distortion: Tensor
) -> tuple[Tensor, int]:
    """Each row's width, and the window. A longer one leaves fewer bits for codes, but rounds them less often.

    `shape` is the part of the state that must meet the budget by itself: all of it, or one share of one layer.
    """
    costs = (impact[..., None] * distortion).flatten(0, 2)
    options = []
    for size in _candidate_windows(shape, bits) if window is None else (window,):
        if (steps := _spare_steps(shape, bits, size)) >= 0:
            choices = torch.cat([allocate_by_multiplier(part, steps) for part in costs.split(shape.rows)])
            error = float(costs.gather(1, choices[:, None]).sum())
            options.append((error / (size if size > 1 else _WINDOWLESS_GAIN), size, choices))
    _, window, choices = min(options, key=lambda option: option[:2])
    return (WIDTHS[0] + 2 * choices).view(impact.shape), window
