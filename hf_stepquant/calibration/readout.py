"""The readout method's statistics: each row is weighed by what its error does to later predictions.

In GDN and Mamba2, half of the samples shape a basis for each layer. The other half measure the rows with it and
without, so a basis that only fits the samples that shaped it is not taken.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .basis import balanced_basis
from .paper import lifetime
from .passes.adjoint import DRAWS, row_weights
from .passes.prefill import Prefills, ReadoutErrors
from .passes.sensitivity import head_sensitivity
from .passes.tracing import Trace
from .widths import READOUT_WIDTHS, error_at

# Layers' inputs are collected, up to this many bytes, so that one backward sweep serves several layers.
_WAITING_NBYTES = 2**28
# Other text may write or read any direction, so each gets this share of its head's mean energy and weight on top.
_DOUBT = 0.01
# A basis costs time and memory, so it must divide a layer's error by this much, with codes of this mean width.
_LEAST_GAIN, _JUDGED_BITS = 1.1, 3.5
# The length of generation that heads which hardly forget are planned for.
_HORIZON = 2**17
# A head that erases nothing goes on filling after a sample ends, and takes an ever larger share of the output. It is
# weighed by this power of its memory, chosen on the demo model over 32,000 tokens. The limit is worth four more bits.
_FILLING_POWER, _MOST_FILLING = 4, 256


def _run(prefills: Prefills, purpose: str, visit: Callable[[Trace], None], *, moments: bool) -> Tensor:
    """Show each layer's trace to `visit`, and return the mean row weights, or the `[layers, Hv, K, K]` mean moments."""
    key_dim, waiting = prefills.shape.geometry.key_dim, list[Trace]()
    total = prefills.zeros(key_dim, dtype=torch.float32) if moments else prefills.zeros()

    def sweep() -> None:
        signs = np.random.default_rng([prefills.seed, sample]).choice([-1.0, 1.0], (len(waiting[0].key), DRAWS))
        found = waiting[0].key.new_zeros(len(waiting), *total.shape[1:], dtype=torch.float32) if moments else None
        weights = row_weights(waiting, torch.from_numpy(signs).float(), found)
        total[waiting[0].layer : waiting[-1].layer + 1] += (weights if found is None else found).cpu()
        waiting.clear()

    def visit_and_keep(trace: Trace) -> None:
        visit(trace)
        nbytes = trace.query.nbytes + trace.key.nbytes + trace.log_decay.nbytes
        if waiting and (waiting[0].key.device != trace.key.device or len(waiting) * nbytes >= _WAITING_NBYTES):
            sweep()
        # q and k are views of a larger tensor, which should not be kept.
        waiting.append(trace._replace(query=trace.query.clone(), key=trace.key.clone(), states=[]))

    for sample in prefills.samples(purpose):
        prefills.run(sample, visit_and_keep, states=True)
        sweep()
    return prefills.team.total(total) / len(prefills.token_ids)


def _shape_bases(prefills: Prefills, sensitivity: Tensor) -> Tensor:
    geometry = prefills.shape.geometry
    held = prefills.zeros(geometry.key_dim, dtype=torch.float32)

    def visit(trace: Trace) -> None:
        total = held.new_zeros(held.shape[1:], device=trace.key.device)
        for state in trace.states:
            total.baddbmm_(state[0], state[0].mT)
        held[trace.layer] += total.cpu()

    read = _run(prefills, "a basis", visit, moments=True) * sensitivity[..., None].float()
    pairs = zip(prefills.team.total(held), read, strict=True)
    return torch.stack([balanced_basis(*pair, geometry.key_heads) for pair in pairs])


def _with_doubt(weight: Tensor, distortion: Tensor, mean_weight: Tensor, mean_energy: Tensor) -> tuple[Tensor, Tensor]:
    """Add `_DOUBT` of the head's mean to each row's weight and energy. The energy is the distortion at 0 bits."""
    energy = distortion[..., :1]
    return weight + _DOUBT * mean_weight, distortion * (1 + _DOUBT * mean_energy / energy.clamp(min=1e-100))


def measure(prefills: Prefills, with_basis: bool) -> dict[str, Any]:
    """The fields of a `Statistics`."""
    shape, (samples, length) = prefills.shape, prefills.token_ids.shape
    sensitivity, bases = head_sensitivity(prefills), None
    if with_basis and not shape.geometry.row_gate and samples > 1:
        bases = _shape_bases(prefills.part(slice(samples // 2), states=32 * (samples // 2)), sensitivity)
        prefills = prefills.part(slice(samples // 2, None))
    errors, errors_in_basis = (ReadoutErrors(prefills, READOUT_WIDTHS) for _ in range(2))
    log_retention, sharers = prefills.zeros(), shape.geometry.value_heads // shape.geometry.key_heads
    strengths = log_retention.new_zeros(2, *shape.row_shape[:2], 1)  # The sums of β and β².

    def visit(trace: Trace) -> None:
        errors.add(trace)
        if bases is not None and trace.states:
            matrices = bases[trace.layer].to(trace.states[0]).repeat_interleave(sharers, dim=0)
            errors_in_basis.add(trace._replace(states=[matrices @ state for state in trace.states]))
        beta = trace.beta.float()
        log_retention[trace.layer] += trace.log_decay.float().mean(0).cpu()
        strengths[:, trace.layer] += torch.stack([beta, beta.square()]).mean(1).cpu()

    read = _run(prefills, "row weights and distortion", visit, moments=bases is not None)
    weight, distortion = read if bases is None else read.diagonal(dim1=-2, dim2=-1).double(), errors.mean()
    mean_weight, mean_energy = weight.mean(-1, keepdim=True), distortion[..., :1].mean(-2, keepdim=True)
    weight, distortion = _with_doubt(weight, distortion, mean_weight, mean_energy)

    taken = {}
    for layer, (matrices, errors_there) in enumerate(
        () if bases is None else zip(bases, errors_in_basis.mean(), strict=True)
    ):
        inverse = matrices.double().inverse().repeat_interleave(sharers, dim=0)
        weight_there = (inverse * (read[layer].double() @ inverse)).sum(-2)
        there = _with_doubt(
            weight_there, errors_there, mean_weight[layer] * inverse.square().sum(-2), mean_energy[layer]
        )
        plain, changed = (
            error_at((sensitivity[layer] * weights)[..., None] * distortions, _JUDGED_BITS)
            for weights, distortions in ((weight[layer], distortion[layer]), there)
        )
        if plain > _LEAST_GAIN * changed:
            taken[shape.layers[layer]], (weight[layer], distortion[layer]) = matrices, there

    # A head that is written gently and hardly decays keeps an error for longer than a sample lasts, so its weight is
    # scaled up by the ratio. It also needs wide rows, or its small updates would round away.
    log_retention, (beta, squared) = (
        prefills.team.total(x) / len(prefills.token_ids) for x in (log_retention, strengths)
    )
    erasure = (2 * beta - squared) * shape.geometry.traits.erases / shape.geometry.key_dim
    memory = 1 / (erasure - 2 * log_retention).clamp(min=1 / _HORIZON) / length  # in samples
    beyond = memory.clamp(min=1)
    filling = 1 if shape.geometry.traits.erases else ((1 + 2 * memory) ** _FILLING_POWER).clamp(max=_MOST_FILLING)
    # Samples are too short to fill a slowly decaying head, so blend its row statistics towards their mean.
    unseen = 1 - 1 / beyond
    weight = weight.lerp(weight.mean(-1, keepdim=True), unseen)
    distortion = distortion.lerp(distortion.mean(-2, keepdim=True), unseen[..., None])
    sensitivity = sensitivity.maximum(unseen)
    return {
        "impact": (weight * sensitivity * beyond * filling).clamp(1e-30, 1e30).float(),
        "lifetime": lifetime(log_retention),
        "distortion": distortion,
        "pivot_rows": prefills.zeros().bool(),
        "widths": READOUT_WIDTHS,
        "basis": taken,
        "density": (beta.square() / squared).nan_to_num(1).clamp(1e-6, 1)[..., 0],
    }
