"""What a worker does as it reads a prompt. The driver sends a job once, and then a `subject` with each prompt.

`listen` gives a recurrent layer's output. `finish` gives what the driver needs of one prompt, and `result` of all.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group

from hf_stepquant import QuantPlan
from hf_stepquant.calibration.passes.gradients import RMS_EPS
from hf_stepquant.calibration.passes.replay import decoded_places, divergence, run_format
from hf_stepquant.calibration.passes.sums import Sums
from hf_stepquant.calibration.passes.tracing import trace_of
from hf_stepquant.model.rules import Call

from .worker import Listener

_LOGIT_ROWS = 32  # at a time, in FP32
# Of each column's own size. It must stand clear of what a deep model's own rounding does to its predictions.
_NOISE = 0.5


class Summing:
    """The subject is a `Sample`."""

    subject: Any

    def __init__(self, sums: Sums) -> None:
        self._sums, self.result = sums, sums.totals

    def listen(self, listener: Listener, layer: Any, call: Call) -> Tensor:
        place, geometry = listener.shape.layers.index(layer.layer_idx), listener.geometry
        output, trace = trace_of(call, place, geometry, self.subject.stops)
        self._sums.visit(self.subject, trace._replace(first_head=layer.tp_rank * geometry.value_heads))
        return output

    def finish(self, listener: Listener, model: Any) -> None:
        self._sums.sweep(self.subject)


class _Comparing:
    """A prompt is read first with the subject None, as it is. Each later reading gives its KL from that one."""

    subject: Any
    length: int
    result: Any = None
    places: Tensor | slice = slice(None)

    def finish(self, listener: Listener, model: Any) -> Tensor | None:
        if not get_pp_group().is_last_rank:
            return None
        hidden = listener.hidden[: self.length][self.places].clone()
        if self.subject is None:
            self._exact = hidden
            return None
        found = []
        for rows in zip(self._exact.split(_LOGIT_ROWS), hidden.split(_LOGIT_ROWS), strict=True):
            exact, logits = map(model.compute_logits, rows)
            if exact is not None:  # vLLM may gather logits in the first worker alone.
                found.append(divergence(exact.float().log_softmax(-1), logits))
        return torch.cat(found).cpu().double() if found else None


@dataclasses.dataclass
class Replaying(_Comparing):
    """The subject is the number of a format."""

    ends: Sequence[int]
    formats: Sequence[QuantPlan | str]

    def __post_init__(self) -> None:
        self.length, self.places = self.ends[-1], decoded_places(self.ends)

    def listen(self, listener: Listener, layer: Any, call: Call) -> Tensor:
        kind = "FP32" if self.subject is None else self.formats[self.subject]
        return run_format(call, self.ends, kind, layer.layer_idx, listener.geometry)


def _column_weights(projection: Any, like: Tensor) -> Tensor:
    """The squared length of each input's weights. They may be quantised, so the layer itself applies them."""
    inputs = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    return projection.quant_method.apply(projection, inputs, None).float().square().sum(-1).cpu()


class Probing(_Comparing):
    """How much each column matters, with no gradients. The subject is a layer, whose outputs get noise.

    The KL that follows says how much the layer matters. Its columns share that by how much of their noise gets through
    the norm, the gate and the output projection. `result` has `[Hv, V]` tensors by the layer's position: the energy
    that got through, and what a unit of relative error would send.
    """

    def __init__(self, length: int, seed: int) -> None:
        self.length, self._seed, self.result = length, seed, dict[int, dict[int, Tensor]]()
        self._clean: dict[int, Tensor] = {}

    def listen(self, listener: Listener, layer: Any, call: Call) -> Tensor:
        output, place = call.run_stock(call.token, None)[0], listener.shape.layers.index(layer.layer_idx)
        if self.subject not in (None, place):
            return output
        power, whole = call.size_of(output).square(), layer.gates().with_skip(output.float(), call.token)
        shares = (whole.square() / (power + RMS_EPS)).mean(1, keepdim=True).clamp(min=1e-4)

        def compare(projection: Any, inputs: tuple[Tensor, ...]) -> None:
            hook.remove()
            if self.subject is None:
                self._clean[place] = inputs[0][: self.length].to("cpu", copy=True)
                return
            change = (inputs[0][: self.length].float().cpu() - self._clean[place]).square().mean(0)
            sent = (change * _column_weights(projection, inputs[0])).view(output.shape[2:]).double()
            by_unit = (power / (power + RMS_EPS)).mean(1, keepdim=True) / (_NOISE**2 * shares)  # as in `head_gradients`
            self.result[place] = {0: sent, 1: sent * by_unit[0, 0].cpu()}

        hook = (layer.out_proj if hasattr(layer, "out_proj") else layer.o_proj).register_forward_pre_hook(compare)
        if self.subject is None:
            return output
        generator = torch.Generator(output.device).manual_seed(hash((self._seed, place, layer.tp_rank)))
        signs = torch.empty_like(whole).bernoulli_(0.5, generator=generator) * 2 - 1
        return output + _NOISE * (shares * (power + RMS_EPS)).sqrt() * signs
