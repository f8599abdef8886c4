"""The Gated DeltaNet layer of Qwen3-Next and the Qwen3.5 family."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.third_party.flash_linear_attention.ops import fused_post_conv_prep

from hf_stepquant_kernels import Gates

from .layer import PackedMixin


class PackedQwenLayer(PackedMixin, QwenGatedDeltaNetAttention):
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
        return Gates(self.A_log, self.dt_bias, None, getattr(self, "beta_scale", 1.0))

    def split(self, convolved: Tensor) -> tuple[Tensor, ...]:
        keys = self.key_dim // self.tp_size
        query, key = convolved[:, : 2 * keys].unflatten(1, (2, -1, self.head_k_dim)).unbind(1)
        return query, key, convolved[:, 2 * keys :].unflatten(1, (-1, self.head_v_dim))

    def _chunks_of(self, starts: Tensor, tokens: int, metadata: Any) -> tuple[Tensor | None, Tensor | None]:
        """The indices and offsets of the prompts' chunks. Only one of vLLM's kernels cannot work them out itself."""
        if metadata is not None:
            return metadata.chunk_indices, metadata.chunk_offsets
        if self.gdn_prefill_backend != "cutedsl":
            return None, None
        from vllm.model_executor.layers.mamba.ops.gdn_chunk_cutedsl import prepare_metadata_cutedsl

        return prepare_metadata_cutedsl(starts, tokens)

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, metadata: Any) -> tuple[Tensor, Tensor]:
        sizes = self.num_k_heads // self.tp_size, self.head_k_dim, self.head_v_dim
        *token, beta = fused_post_conv_prep(*inputs, self.A_log, self.dt_bias, *sizes, True)
        scale, (indices, offsets) = self.gates().beta_scale, self._chunks_of(starts, len(beta), metadata)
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
