"""The Gated DeltaNet layer of the Qwen families and OLMo-Hybrid."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.third_party.flash_linear_attention.ops import fused_post_conv_prep
from vllm.third_party.flash_linear_attention.ops.index import prepare_chunk_indices, prepare_chunk_offsets
from vllm.third_party.flash_linear_attention.ops.utils import FLA_CHUNK_SIZE
from vllm.utils.torch_utils import async_tensor_h2d

from hf_stepquant_engine import Bounds
from hf_stepquant_kernels import Gates

from .mixin import PackedMixin


@functools.lru_cache(64)  # All layers of a step ask for the same.
def _fla_chunks_of(bounds: Bounds, device: torch.device) -> list[Tensor]:
    starts = torch.tensor(bounds, dtype=torch.int32, device="cpu")
    on_host = prepare_chunk_indices(starts, FLA_CHUNK_SIZE), prepare_chunk_offsets(starts, FLA_CHUNK_SIZE)
    return [async_tensor_h2d(table, device=device) for table in on_host]


class PackedQwenLayer(PackedMixin):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Despite its name, this only projects, and calls `_forward_core` through an operator that compilers skip.
        self._forward_method = self.forward_cuda
        self.enable_fused_gdn_spec_decode = False
        self._checkpoint_alignment = None

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self.advance(mixed_qkv, a, b, core_attn_out):
            self.tune_in_fp32(self._warmup_prefill_kernels, mixed_qkv, 0)

    def gates(self) -> Gates:
        return Gates(self.A_log, self.dt_bias, None, self.beta_scale)

    def split(self, convolved: Tensor) -> tuple[Tensor, ...]:
        keys = self.key_dim // self.tp_size
        query, key = convolved[:, : 2 * keys].unflatten(1, (2, -1, self.head_k_dim)).unbind(1)
        return query, key, convolved[:, 2 * keys :].unflatten(1, (-1, self.head_v_dim))

    def _chunks_of(self, starts: Tensor, bounds: Bounds) -> Sequence[Tensor]:
        """The indices and offsets of the prompts' chunks."""
        if self.gdn_prefill_backend != "cutedsl":
            return _fla_chunks_of(bounds, starts.device)
        from vllm.model_executor.layers.mamba.ops.gdn_chunk_cutedsl import prepare_metadata_cutedsl

        return prepare_metadata_cutedsl(starts, bounds[-1], FLA_CHUNK_SIZE)

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        sizes = self.num_k_heads // self.tp_size, self.head_k_dim, self.head_v_dim
        *token, beta = fused_post_conv_prep(*inputs, self.A_log, self.dt_bias, *sizes, True)
        scale, (indices, offsets) = self.gates().beta_scale, self._chunks_of(starts, bounds)
        outputs, states = self.chunk_gated_delta_rule(
            **{name: tensor[None] for name, tensor in zip("qkvg", token, strict=True)},
            beta=(beta if scale == 1 else scale * beta)[None],
            initial_state=states,
            output_final_state=True,
            cu_seqlens=starts,
            chunk_indices=indices,
            chunk_offsets=offsets,
            use_qk_l2norm_in_kernel=False,
        )
        return outputs[0], states
