"""A worker whose recurrent layers hand their inputs to a job, and take their outputs from it."""

import functools
import os
import signal
import threading
import weakref
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_stepquant.calibration.passes.scan import scan
from hf_stepquant.model.likeness import weight_signs
from hf_stepquant.model.rules import Call
from hf_stepquant.model.rules.delta import head_size
from hf_stepquant.model.rules.mamba2 import group_size
from hf_stepquant_engine.families import served_shape
from hf_stepquant_kernels import Token

from ..layers import layer_for
from ..layers.mixin import PackedMixin


class Listener:
    """Takes the place of a `PackedModel`.

    Attributes:
        geometry: Of this worker's heads.
        job: One of `jobs`. It is at work only while `tokens`, the length of the prompt, is not 0.
        hidden: The model's last output.
        error: What the job raised. Raising it in a layer would stop the engine, and leave the others waiting.
    """

    def __init__(self, config: Any) -> None:
        self.shape = served_shape(config.model_config.hf_text_config, "vllm")
        self.geometry = self.shape.share(config.parallel_config.tensor_parallel_size).geometry
        self.layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.job: Any = None
        self.hidden: Any = None
        self.error: Exception | None = None
        self.tokens = self.calls = 0

    def add(self, layer: Any) -> None:
        self.layers[layer.layer_idx] = layer
        layer.gemm_rs_ar = layer._fused_gdn_gated_rms_norm = None  # These would hide the output projection's input.

    def listen(self, layer: Any, inputs: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
        """`[T, Hv, V]` outputs, for a prompt that starts from nothing."""
        (weight, bias), gates, unit_keys = layer.convolution_weights(), layer.gates(), self.geometry.traits.unit_keys
        padded = F.pad(inputs.T.float(), (weight.shape[1] - 1, 0))
        convolved = F.conv1d(
            padded, weight[:, None].float(), bias if bias is None else bias.float(), groups=len(weight)
        )
        token = gates.applied(Token._make((*layer.split(F.silu(convolved).T), gate, beta)))
        token = Token(*(x[None] for x in (*(x.to(inputs.dtype) for x in token[:3]), *token[3:])))

        def run_dense(token: Token, state: Tensor | None) -> tuple[Tensor, Tensor]:
            output, (last,) = scan(token, unit_keys, self.geometry, [token.value.shape[1]], state)
            return output, last

        by_group = functools.partial(group_size, token.value, token.key.shape[2], gates.skip)
        call = Call(token, None, unit_keys, False, False, run_dense, head_size if gates.skip is None else by_group)
        self.calls += 1
        return gates.with_skip(self.job.listen(self, layer, call), token)[0]


class _Listening:
    """Comes before a `PackedMixin`, and leaves the layer its stock state, which is never used."""

    next_model: ClassVar[Listener]

    def advance(self, inputs: Tensor, gate: Tensor, beta: Tensor, outputs: Tensor) -> bool:
        listener, length = self.next_model, self.next_model.tokens
        outputs.zero_()
        if length and listener.error is None:
            try:
                outputs[:length] = listener.listen(self, inputs[:length], gate[:length], beta[:length])
            except Exception as error:
                listener.error = error
        return True


def _stock(name: str) -> Any:
    return lambda layer, *arguments: getattr(super(PackedMixin, layer), name)(*arguments)


for _name in ("get_state_shape", "get_state_dtype", "bind_kv_cache"):
    setattr(_Listening, _name, _stock(_name))


def prepare(config: Any) -> None:
    _Listening.next_model = Listener(config)
    layer_for(config).register(_Listening)


# The driver calls the functions below in every worker.


def describe(worker: Any) -> tuple[int, dict[int, str | None]]:
    """The worker's place among those that share a layer's heads, and the signs of each of its layers' weights."""
    listener = _Listening.next_model
    worker.get_model().register_forward_hook(lambda _, __, hidden: setattr(listener, "hidden", hidden))
    signs = {i: weight_signs(x.named_modules(prefix=f"layers.{i}"), [i]) for i, x in listener.layers.items()}
    return next((layer.tp_rank for layer in listener.layers.values()), 0), signs


def give(worker: Any, job: Any) -> Any:
    """Returns the result of the job that this one replaces."""
    done, _Listening.next_model.job = _Listening.next_model.job, job
    return None if done is None else done.result


def start(worker: Any, tokens: int, subject: Any) -> None:
    listener = _Listening.next_model
    listener.tokens, listener.calls, listener.job.subject = tokens, 0, subject


@torch.inference_mode()
def finish(worker: Any) -> tuple[Exception | None, Any]:
    listener = _Listening.next_model
    listener.tokens, found = 0, listener.job.finish(listener, worker.get_model())
    if listener.error is None and listener.calls != len(listener.layers):
        listener.error = RuntimeError("vLLM did not take the prompt through each recurrent layer in one step.")
    return listener.error, found


def leave(worker: Any) -> None:
    """End the command on every machine but the first, once this call is answered. vLLM would leave it waiting."""
    if worker.vllm_config.parallel_config.node_rank:
        threading.Timer(1, os.kill, (os.getppid(), signal.SIGTERM)).start()
