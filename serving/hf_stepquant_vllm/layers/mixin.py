"""What vLLM's recurrent layers need in order to keep a packed state, whatever their family."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from hf_stepquant_engine import Bounds, Group, Prompts
from hf_stepquant_kernels import Gates, Token

from ..batch import aligned, rehearsals
from ..model import PackedModel
from . import convolution


class PackedMixin(MambaBase):
    """Comes before a stock layer among a class's bases, and replaces its second state with a frame.

    A family supplies `gates`, `split` and `chunk`.
    """

    # vLLM's own code constructs the layers, so the worker cannot pass this as an argument.
    next_model: ClassVar[PackedModel]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.packed, self._is_rehearsed = self.next_model, True
        super().__init__(*arguments, **keywords)
        if self.convolution_activation() not in ("silu", "swish"):
            raise ValueError(f"STEPQuant serves convolutions that end in a SiLU, not in {self.activation!r}.")
        self.packed.add(self)

    def convolution_activation(self) -> str:
        return self.activation

    def convolution_weights(self) -> tuple[Tensor, Tensor | None]:
        """`[channels, width]`, and any bias. On some CPUs vLLM rearranges the weight for a kernel of its own."""
        return getattr(self.conv1d, "_cpu_unpacked_conv_weight", self.conv1d.weight).flatten(1), self.conv1d.bias

    def gates(self) -> Gates:
        raise NotImplementedError

    def split(self, convolved: Tensor) -> tuple[Tensor, ...]:
        """The query, key and value."""
        raise NotImplementedError

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """vLLM's own kernel for prompts on a GPU: its outputs, and the last `[N, Hv, V, K]` states.

        `inputs` are the convolution's output, and the projected gate and β. `bounds` are `starts` on the host.
        """
        raise NotImplementedError

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return super().get_state_shape()[0], self.packed.frame.shape

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return super().get_state_dtype()[0], torch.uint8

    def tune_in_fp32(self, tune: Callable[..., None], inputs: Tensor, *arguments: Any) -> None:
        """vLLM tunes its kernel for prompts while memory is still free, for the state's dtype. `chunk` gives FP32."""
        if inputs.is_cuda:
            self.__dict__["get_state_dtype"] = lambda: (inputs.dtype, torch.float32)
            try:
                tune(inputs, *arguments)
            finally:
                del self.__dict__["get_state_dtype"]

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        """The plain spec. A stock layer's own says how to cut its state by heads, and a frame cannot be cut."""
        return MambaBase.get_kv_cache_spec(self, vllm_config)

    def get_cache_checkpoint_alignment(self) -> None:
        """No state is saved from the middle of a prompt's chunk, so the scheduler ends a chunk where it wants one."""

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """Only `kv_cache` may refer to the pool, since vLLM frees a pool by resetting that."""
        super().bind_kv_cache(kv_cache)
        self.packed.states.bind(self.layer_idx, self.kv_cache[1])
        self._is_rehearsed = not self.packed.needs_rehearsal(self)

    def advance(self, inputs: Tensor, gate: Tensor, beta: Tensor, outputs: Tensor) -> bool:
        """Fill `[T, Hv, V]` outputs. False if vLLM is only measuring memory or warming up, and has no requests."""
        if not self._is_rehearsed and len(self.kv_cache):
            self._rehearse(inputs, gate, beta, outputs)
        by_layer = get_forward_context().attn_metadata
        if not isinstance(by_layer, dict) or (metadata := by_layer.get(self.prefix)) is None:
            return False
        with self.packed.turn_of(self, by_layer) as groups:
            for group in groups:
                self._advance(group, metadata, inputs, gate, beta, outputs)
        return True

    def _advance(self, group: Group, metadata: Any, *tensors: Tensor) -> None:
        states, (history, frames) = self.packed.states, self.kv_cache
        inputs, gate, beta, outputs = (tensor[group.tokens] for tensor in tensors)
        convolve = convolution.on_gpu if states.backend == "triton" else convolution.on_cpu
        history = history.mT if is_conv_state_dim_first() else history
        convolved = convolve(inputs, *self.convolution_weights(), history, group, metadata)

        def chunk(prompts: Prompts, dense: Tensor) -> tuple[Tensor, Tensor]:
            starts = prompts.requests.starts
            assert starts is not None
            given = (aligned(tensor[prompts.tokens]) for tensor in (convolved, gate, beta))
            result, dense = self.chunk(*given, states=dense.mT.contiguous(), starts=starts, bounds=prompts.bounds)
            return result, dense.mT

        token = Token._make((*self.split(convolved), gate, beta))
        states.advance(self.layer_idx, frames, group, token, self.gates(), outputs, chunk)
        if isinstance(group.tokens, Tensor):  # Then `outputs` is a copy.
            tensors[-1][group.tokens] = outputs

    def _rehearse(self, *tensors: Tensor) -> None:
        """Compile and check every kernel that a step can take, in the first pass that vLLM makes as it starts."""
        self._is_rehearsed, states = True, self.packed.states
        states.end()
        tokens = max(states.many_requests, 17)
        like = [x.new_empty_strided((tokens, *x.shape[1:]), x.stride()).zero_() for x in tensors]
        for group in rehearsals(states.frame.drafts, states.many_requests, states.device):
            states.begin([(group, {self.layer_idx: self.kv_cache[1]})])
            self._advance(group, None, *like)
            states.end()
