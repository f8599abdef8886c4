"""The Gated DeltaNet layer of Qwen3-Next and the Qwen3.5 family."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.third_party.flash_linear_attention.ops import fused_post_conv_prep

from hf_stepquant_kernels import Token

from .layer import PackedLayer


class PackedQwenLayer(PackedLayer, QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Despite its name, this only projects, and calls `_forward_core` through an operator that compilers skip.
        self._forward_method = self.forward_cuda
        self.enable_fused_gdn_spec_decode = False
        self._checkpoint_alignment = None

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self.advance(mixed_qkv, a, b, core_attn_out) and mixed_qkv.is_cuda:
            self._tune_chunk_kernel(mixed_qkv)

    def _tune_chunk_kernel(self, inputs: Tensor) -> None:
        """vLLM tunes it while memory is still free, for the state's dtype. `chunk` gives it FP32."""
        self.__dict__["get_state_dtype"] = lambda: (inputs.dtype, torch.float32)
        try:
            self._warmup_prefill_kernels(inputs, 0)
        finally:
            del self.__dict__["get_state_dtype"]

    def token(self, *inputs: Tensor, normalize: bool = False) -> Token:
        convolved, gate, beta = inputs
        geometry = self.layout.spec.geometry
        if self.backend == "triton":
            sizes = geometry.key_heads, geometry.key_dim, geometry.value_dim
            token = Token(*fused_post_conv_prep(convolved, gate, beta, self.A_log, self.dt_bias, *sizes, normalize))
        else:
            keys = geometry.key_heads * geometry.key_dim
            query, key = convolved[:, : 2 * keys].unflatten(1, (2, geometry.key_heads, -1)).unbind(1)
            value = convolved[:, 2 * keys :].unflatten(1, (geometry.value_heads, -1))
            log_decay = -self.A_log.float().exp() * F.softplus(gate.float() + self.dt_bias)
            token = Token(query, key, value, log_decay, beta.float().sigmoid())
        scale = getattr(self, "beta_scale", 1)
        return token if scale == 1 else token._replace(beta=scale * token.beta)

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, metadata: Any) -> tuple[Tensor, Tensor]:
        token = self.token(*inputs, normalize=True)
        outputs, states = self.chunk_gated_delta_rule(
            **{name: tensor[None] for name, tensor in zip(("q", "k", "v", "g", "beta"), token, strict=True)},
            initial_state=states,
            output_final_state=True,
            cu_seqlens=starts,
            chunk_indices=metadata.chunk_indices,
            chunk_offsets=metadata.chunk_offsets,
            use_qk_l2norm_in_kernel=False,
        )
        return outputs[0], states
