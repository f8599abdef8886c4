"""The readout method's statistics: each row is weighed by what its error does to later predictions.

In GDN and Mamba2, half of the samples shape a basis for each layer. The other half measure the rows with it and
without, so a basis that only fits the samples that shaped it is not taken. Everything is measured on the user's
text and on far text, and then mixed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .basis import balanced_basis
from .gains import balanced_gains, column_energy
from .paper import lifetime
from .passes.adjoint import DRAWS, row_weights
from .passes.prefill import Prefills, ReadoutErrors
from .passes.sensitivity import column_information, head_sensitivity
from .passes.tracing import Trace
from .widths import READOUT_WIDTHS, error_at

# Layers' inputs are collected, up to this many bytes, so that one backward sweep serves several layers.
_WAITING_NBYTES = 2**28
# Far text's share of the measurements. In the gains and the bases, it costs the user's text next to nothing. In the
# widths it is lowered, until the error on the user's text, with codes of this mean width, grows by at most this factor.
_FAR_SHARE, _FAR_BITS, _MOST_FAR_COST = 0.3, 5, 1.18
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


def _moments(prefills: Prefills) -> Tensor:
    """`[2, layers, Hv, K, K]`: the mean second moments of what the states hold, and of what reads them."""
    held = prefills.zeros(prefills.shape.geometry.key_dim, dtype=torch.float32)

    def visit(trace: Trace) -> None:
        total = held.new_zeros(held.shape[1:], device=trace.key.device)
        for state in trace.states:
            total.baddbmm_(state[0], state[0].mT)
        held[trace.layer] += total.cpu()

    read = _run(prefills, "a basis", visit, moments=True)
    return torch.stack([prefills.team.total(held) / prefills.num_states, read])


def _shape_bases(own: Prefills, far: Prefills, sensitivity: Tensor) -> Tensor:
    held, read = _moments(own).lerp_(_moments(far), _FAR_SHARE)
    pairs = zip(held, read * sensitivity[..., None].float(), strict=True)
    return torch.stack([balanced_basis(*pair, own.shape.geometry.key_heads) for pair in pairs])


class _Rows(NamedTuple):
    """`[layers, Hv, K]` weights, and each row's distortion at each width. That at 0 bits is the row's energy."""

    weight: Tensor
    distortion: Tensor

    def with_doubt(self, mean_weight: Tensor, mean_energy: Tensor) -> "_Rows":
        energy = self.distortion[..., :1].clamp(min=1e-100)
        return _Rows(self.weight + _DOUBT * mean_weight, self.distortion * (1 + _DOUBT * mean_energy / energy))

    def blended(self, share: Tensor) -> "_Rows":
        """Each row moved towards its head's mean."""
        weight = self.weight.lerp(self.weight.mean(-1, keepdim=True), share)
        return _Rows(weight, self.distortion.lerp(self.distortion.mean(-2, keepdim=True), share[..., None]))

    def costs(self, sensitivity: Tensor) -> Tensor:
        return (sensitivity * self.weight)[..., None] * self.distortion

    def mixed_with(self, far: "_Rows", share: float) -> "_Rows":
        """A row's cost is its weight times its energy. The costs are mixed, since a text reads what it has written."""
        distortion = self.distortion.lerp(far.distortion, share)
        own_cost, far_cost = (rows.weight * rows.distortion[..., 0] for rows in (self, far))
        weight = own_cost.lerp(far_cost, share) / distortion[..., 0]
        return _Rows(torch.where(distortion[..., 0] > 0, weight, self.weight), distortion)


def _with_far_text(own: _Rows, far: _Rows, sensitivity: Tensor) -> _Rows:
    limit = _MOST_FAR_COST * error_at(costs := own.costs(sensitivity), _FAR_BITS)
    for step in range(24):
        mixed = own.mixed_with(far, _FAR_SHARE * 0.8**step)
        if error_at(costs, _FAR_BITS, mixed.costs(sensitivity)) <= limit:
            break
    return mixed


def _measure_rows(prefills: Prefills, bases: Tensor | None) -> tuple[list[_Rows], Tensor, Tensor]:
    """The rows as they are and in any bases, the mean log decay, and the means of β and β²."""
    shape, errors, errors_in_basis = prefills.shape, *(ReadoutErrors(prefills, READOUT_WIDTHS) for _ in range(2))
    log_retention, sharers = prefills.zeros(), shape.geometry.value_heads // shape.geometry.key_heads
    strengths = log_retention.new_zeros(2, *shape.row_shape[:2], 1)

    def visit(trace: Trace) -> None:
        errors.add(trace)
        if bases is not None and trace.states:
            matrices = bases[trace.layer].to(trace.states[0]).repeat_interleave(sharers, dim=0)
            errors_in_basis.add(trace._replace(states=[matrices @ state for state in trace.states]))
        beta = trace.beta.float()
        log_retention[trace.layer] += trace.log_decay.float().mean(0).cpu()
        strengths[:, trace.layer] += torch.stack([beta, beta.square()]).mean(1).cpu()

    read = _run(prefills, "row weights and distortion", visit, moments=bases is not None)
    plain = _Rows(read if bases is None else read.diagonal(dim1=-2, dim2=-1).double(), errors.mean())
    mean_weight, mean_energy = plain.weight.mean(-1, keepdim=True), plain.distortion[..., :1].mean(-2, keepdim=True)
    rows = [plain.with_doubt(mean_weight, mean_energy)]
    if bases is not None:
        weight, stretch = prefills.zeros(), prefills.zeros()
        for layer, matrices in enumerate(bases):
            inverse = matrices.double().inverse().repeat_interleave(sharers, dim=0)
            weight[layer], stretch[layer] = (
                (inverse * (read[layer].double() @ inverse)).sum(-2),
                inverse.square().sum(-2),
            )
        rows.append(_Rows(weight, errors_in_basis.mean()).with_doubt(mean_weight * stretch, mean_energy))
    log_retention, strengths = (prefills.team.total(x) / len(prefills.token_ids) for x in (log_retention, strengths))
    return rows, log_retention, strengths


def measure(own: Prefills, far: Prefills, with_basis: bool) -> dict[str, Any]:
    """The fields of a `Statistics`, from the user's samples and from some of far text."""
    shape, (samples, length) = own.shape, own.token_ids.shape
    half = len(far.token_ids) // 2
    energy = column_energy(own.part(slice(2), length=512)).lerp(column_energy(far.part(slice(half))), _FAR_SHARE)
    gains = balanced_gains(energy, information := column_information(own))
    own, far = replace(own, gains=gains), replace(far, gains=gains)
    sensitivity, bases = head_sensitivity(information, gains), None
    if with_basis and not shape.geometry.row_gate and samples > 1:
        bases = _shape_bases(own.part(slice(samples // 2), 32 * (samples // 2)), far.part(slice(half)), sensitivity)
        own, far = own.part(slice(samples // 2, None)), far.part(slice(half, None))
    own_rows, log_retention, (beta, squared) = _measure_rows(own, bases)
    far_rows, taken = _measure_rows(far, bases)[0], {}
    if bases is not None:
        costs = (x.mixed_with(y, _FAR_SHARE).costs(sensitivity) for x, y in zip(own_rows, far_rows, strict=True))
        for layer, (matrices, plain, changed) in enumerate(zip(bases, *costs, strict=True)):
            if error_at(plain, _JUDGED_BITS) > _LEAST_GAIN * error_at(changed, _JUDGED_BITS):
                taken[shape.layers[layer]] = matrices
                for rows, there in (own_rows, far_rows):
                    rows.weight[layer], rows.distortion[layer] = there.weight[layer], there.distortion[layer]

    # A head that is written gently and hardly decays keeps an error for longer than a sample lasts, so its weight is
    # scaled up by the ratio. It also needs wide rows, or its small updates would round away.
    erasure = (2 * beta - squared) * shape.geometry.traits.erases / shape.geometry.key_dim
    memory = 1 / (erasure - 2 * log_retention).clamp(min=1 / _HORIZON) / length  # in samples
    beyond = memory.clamp(min=1)
    filling = 1 if shape.geometry.traits.erases else ((1 + 2 * memory) ** _FILLING_POWER).clamp(max=_MOST_FILLING)
    # Samples are too short to fill a slowly decaying head, so blend its row statistics towards their mean.
    unseen = 1 - 1 / beyond
    importance = sensitivity.maximum(unseen) * beyond * filling
    weight, distortion = _with_far_text(own_rows[0].blended(unseen), far_rows[0].blended(unseen), importance)
    return {
        "impact": (weight * importance).clamp(1e-30, 1e30).float(),
        "lifetime": lifetime(log_retention),
        "distortion": distortion,
        "pivot_rows": own.zeros().bool(),
        "widths": READOUT_WIDTHS,
        "basis": taken,
        "gains": gains,
        "density": (beta.square() / squared).nan_to_num(1).clamp(1e-6, 1)[..., 0],
    }
