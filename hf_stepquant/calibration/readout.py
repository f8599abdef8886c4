"""The readout method's statistics: each row is weighed by what its error does to later predictions.

In GDN and Mamba2, half of the samples shape a basis for each layer. The other half measure the rows with it and
without, so a basis that only fits the samples that shaped it is not taken. Everything is measured on the user's
text and on far text, and then mixed.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_stepquant_kernels import build_layout
from hf_stepquant_kernels.reference.fit import fit, reconstruct
from hf_stepquant_kernels.reference.recurrence import rotate

from .basis import balanced_basis
from .gains import balanced_gains, column_energy
from .paper import lifetime
from .passes.prefill import Prefills
from .passes.sensitivity import column_information, head_sensitivity
from .passes.tracing import Trace
from .widths import READOUT_WIDTHS, error_at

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


def _held(trace: Trace) -> list[Tensor]:
    return [trace.summed(lambda state: state @ state.mT)]


def _moments(prefills: Prefills) -> tuple[Tensor, Tensor]:
    """`[layers, Hv, K, K]`: the mean second moments of what the states hold, and of what reads them."""
    held, read = prefills.summed("a basis", _held, adjoint="moments", dtype=torch.float32)
    return held.div_(prefills.num_states), read.div_(len(prefills.token_ids))


def _shape_bases(own: Prefills, far: Prefills, sensitivity: Tensor) -> Tensor:
    held, read = (x.lerp_(y, _FAR_SHARE) for x, y in zip(_moments(own), _moments(far), strict=True))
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


def _rounding_errors(trace: Trace) -> list[Tensor]:
    """Each row's energy, and for each head and width the share of it that rounding loses.

    The rotation makes all rows alike but for their size, so a few states give that share.
    """
    shares = trace.size.new_zeros(trace.geometry.value_heads, len(READOUT_WIDTHS))
    for index in trace.rounded:
        bits = torch.zeros(trace.states[0].shape[1:3], dtype=torch.long, device="cpu")
        layouts = [
            build_layout(trace.geometry, bits + x, method="readout").to(shares.device) for x in READOUT_WIDTHS[1:]
        ]
        state = rotate(trace.states[index], layouts[0].spec)
        errors = [state, *(reconstruct(fit(state, layout), layout) - state for layout in layouts)]
        squared = torch.stack([error.square().mean(-1) for error in errors], dim=-1)
        shares += (squared / squared[..., :1]).nan_to_num(0, 0).sum((0, 2))
    return [trace.summed(lambda state: state.square().mean(-1)), shares]


def _row_terms(bases: Tensor | None, trace: Trace) -> list[Tensor]:
    """`bases` has a matrix for each value head."""
    beta, log_decay = trace.beta.float(), trace.log_decay.float().mean(0).expand(-1, trace.geometry.key_dim)
    terms = [log_decay, beta.mean(0), beta.square().mean(0), *_rounding_errors(trace)]
    if bases is not None:
        matrices = trace.own(bases).to(trace.size)
        terms += _rounding_errors(trace._replace(states=[matrices @ state for state in trace.states]))
    return terms


def _measure_rows(prefills: Prefills, bases: Tensor | None) -> tuple[list[_Rows], list[Tensor]]:
    """The rows as they are and in any bases. Then the means of the log decay, β and β²."""

    def distortion(energy: Tensor, shares: Tensor) -> Tensor:
        return (energy / prefills.num_states)[..., None] * (shares / shares[..., :1]).nan_to_num(1)[:, :, None]

    geometry, samples = prefills.shape.geometry, len(prefills.token_ids)
    sharers, adjoint = geometry.value_heads // geometry.key_heads, "weights" if bases is None else "moments"
    terms = functools.partial(_row_terms, None if bases is None else bases.repeat_interleave(sharers, dim=1))
    *sums, read = prefills.summed("row weights and distortion", terms, adjoint=adjoint)
    read /= samples
    plain = _Rows(read if bases is None else read.diagonal(dim1=-2, dim2=-1).double(), distortion(*sums[3:5]))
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
        rows.append(_Rows(weight, distortion(*sums[5:])).with_doubt(mean_weight * stretch, mean_energy))
    return rows, [total / samples for total in sums[:3]]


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
    own_rows, (log_retention, beta, squared) = _measure_rows(own, bases)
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
