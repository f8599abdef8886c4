"""The Kimi Delta Attention layer of Kimi-Linear."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention

from hf_stepquant_kernels import Token

from .layer import PackedLayer


class PackedKimiLayer(PackedLayer, KimiGatedDeltaNetAttention):
    @eager_break_during_capture
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        if self.advance(mixed_qkv, g1[0], beta[0], core_attn_out[0]):
            core_attn_out.copy_(self.o_norm(core_attn_out, g2))

    def _split(self, convolved: Tensor) -> tuple[Tensor, ...]:
        return convolved.unflatten(1, (3, self.local_num_heads, self.head_dim)).unbind(1)

    def token(self, *inputs: Tensor) -> Token:
        convolved, gate, beta = inputs
        gate, rate = gate + self.dt_bias.view(gate.shape[1:]), self.A_log.exp()[:, None]
        floor = self.gate_lower_bound
        log_decay = -rate * F.softplus(gate) if floor is None else floor * (rate * gate).sigmoid()
        return Token._make((*self._split(convolved), log_decay, beta.float().sigmoid()))

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, metadata: Any) -> tuple[Tensor, Tensor]:
        from vllm.models.kimi_k3.nvidia.ops.third_party.kda import chunk_kda_with_fused_gate

        convolved, gate, beta = inputs
        outputs, states = chunk_kda_with_fused_gate(
            *(tensor[None] for tensor in (*self._split(convolved), gate, beta)),
            A_log=self.A_log,
            g_bias=self.dt_bias,
            lower_bound=self.gate_lower_bound,
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=starts,
        )
        return outputs[0], states
