"""What vLLM's delta-rule layers need in order to keep a packed state, whatever their family."""

import dataclasses
import importlib
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

import hf_stepquant_kernels as kernels
from hf_stepquant import QuantPlan
from hf_stepquant_kernels import Requests, Token

from .batch import Group, groups_of
from .frame import PADDING, Frame


class PackedLayer(GatedDeltaNetAttention):
    """Comes before a stock layer among a class's bases, and replaces its second state with a frame.

    A family supplies `token` and `chunk`. Their `inputs` are the convolution's output, and the projected gate and β.
    """

    # vLLM's models construct their layers, so the worker passes these by the class.
    next_plan: ClassVar[QuantPlan]
    next_frame: ClassVar[Frame]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.frame = self.next_frame
        super().__init__(*arguments, **keywords)
        if self.activation not in ("silu", "swish"):
            raise ValueError(f"STEPQuant serves convolutions that end in a SiLU, not in {self.activation!r}.")
        device = self.conv1d.weight.device
        self.layout = self.next_plan.layout(self.layer_idx, device, (self.tp_rank, self.tp_size))
        for index, table in enumerate(self.layout.tables):  # Sleep mode restores buffers.
            self.register_buffer(f"stepquant_table_{index}", table, persistent=False)
        self.use_backend(kernels.choose_backend("cpu" if current_platform.is_cpu() else "triton", device))

    def use_backend(self, backend: str) -> None:
        self.backend = backend
        self.around = importlib.import_module(".on_gpu" if backend == "triton" else ".on_cpu", __package__)

    def token(self, *inputs: Tensor) -> Token:
        """The recurrence's inputs, with queries and keys that are not yet of unit length."""
        raise NotImplementedError

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, metadata: Any) -> tuple[Tensor, Tensor]:
        """vLLM's own kernel for prompts on a GPU: its outputs, and the last `[N, Hv, V, K]` states."""
        raise NotImplementedError

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return super().get_state_shape()[0], self.frame.shape

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return super().get_state_dtype()[0], torch.uint8

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        """Drafts take no pages. From vLLM 0.35, `worker` says so in another place."""
        return dataclasses.replace(super().get_kv_cache_spec(vllm_config), num_speculative_blocks=0)

    def get_cache_checkpoint_alignment(self) -> None:
        """No state is saved from the middle of a prompt's chunk, so the scheduler ends a chunk where it wants one."""

    get_prefill_checkpoint_alignment = get_cache_checkpoint_alignment  # Its name before vLLM 0.35.

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        history, self.frames = self.kv_cache
        self.history = history.mT if is_conv_state_dim_first() else history
        self.pages = self.frame.pages(self.frames)
        nobody = Requests(self.layout.heads.new_full((1,), PADDING), padding=PADDING)
        kernels.unpack(self.pages, self.layout, self.backend, nobody)  # Compiles now, and not under the first request.

    def advance(self, inputs: Tensor, gate: Tensor, beta: Tensor, outputs: Tensor) -> bool:
        """Fill `[T, Hv, V]` outputs. False if vLLM is only measuring memory, and there is no pool yet."""
        by_layer = get_forward_context().attn_metadata
        if not isinstance(by_layer, dict) or (metadata := by_layer.get(self.prefix)) is None:
            return False
        # On some CPUs vLLM rearranges the weight for a kernel of its own.
        weight = getattr(self.conv1d, "_cpu_unpacked_conv_weight", self.conv1d.weight).flatten(1)
        for group in groups_of(metadata):
            tokens = group.tokens
            convolved = self.around.convolve(inputs[tokens], weight, self.history, group, metadata)
            outputs[tokens] = self._step(group, metadata, convolved, gate[tokens], beta[tokens]).to(outputs.dtype)
        return True

    def _step(self, group: Group, metadata: Any, *inputs: Tensor) -> Tensor:
        if self.frame.drafts:
            self._commit_accepted(group)
        if group.accepted is not None:
            outputs, records = kernels.verify(
                self.pages, self.token(*inputs), self.layout, self.backend, group.requests
            )
            self.around.keep(self.frames, self.frame, group, records.flatten(1))
            return outputs
        if self.frame.drafts:
            self.around.keep(self.frames, self.frame, group, None)
        parts, count, slots = [], group.decodes, group.requests.slots
        if count and slots is not None:
            token, requests = self.token(*(x[:count] for x in inputs)), Requests(slots[:count], padding=PADDING)
            parts.append(kernels.decode(self.pages, token, self.layout, self.backend, requests))
        if group.prompts is not None:
            parts.append(self._read_prompts(group.prompts, metadata, *(x[count:] for x in inputs)))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _commit_accepted(self, group: Group) -> None:
        counts, slots = self.around.settle(self.frames, self.frame, group), group.requests.slots
        records = self.frame.records(self.frames)[slots].view(-1, len(self.layout.heads), self._record_nbytes)
        kernels.commit(self.pages, records, self.layout, self.backend, Requests(slots, padding=PADDING), counts)

    @property
    def _record_nbytes(self) -> int:
        return self.layout.spec.record_offsets.end

    def _read_prompts(self, requests: Requests, metadata: Any, *inputs: Tensor) -> Tensor:
        if self.backend != "triton":
            return kernels.prefill(self.pages, self.token(*inputs), self.layout, self.backend, requests)
        assert requests.starts is not None
        whose = requests._replace(starts=None)
        states = kernels.unpack(self.pages, self.layout, self.backend, whose).mT.contiguous()
        outputs, states = self.chunk(*inputs, states=states, starts=requests.starts, metadata=metadata)
        kernels.pack_into(self.pages, states.mT, self.layout, self.backend, whose)
        return outputs
