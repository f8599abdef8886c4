"""The Kimi Delta Attention layer of Kimi-Linear."""

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention

from hf_stepquant_engine import Bounds
from hf_stepquant_kernels import Gates

from .mixin import PackedMixin


class PackedKimiLayer(PackedMixin, KimiGatedDeltaNetAttention):
    @eager_break_during_capture
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        if self.advance(mixed_qkv, g1[0], beta[0], core_attn_out[0]):
            core_attn_out.copy_(self.o_norm(core_attn_out, g2))

    def split(self, convolved: Tensor) -> tuple[Tensor, ...]:
        return convolved.unflatten(1, (3, self.local_num_heads, self.head_dim)).unbind(1)

    def _rehearse(self, *tensors: Tensor) -> None:
        super()._rehearse(*tensors)
        for tokens in (1, 2, 16):
            outputs = tensors[-1].new_zeros(1, tokens, self.local_num_heads, self.head_dim)
            self.o_norm(outputs, torch.zeros_like(outputs[0]))

    def gates(self) -> Gates:
        return Gates(self.A_log, self.dt_bias, self.gate_lower_bound)

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        from vllm.models.kimi_k3.nvidia.ops.third_party.kda import chunk_kda_with_fused_gate

        convolved, gate, beta = inputs
        outputs, states = chunk_kda_with_fused_gate(
            *(tensor[None] for tensor in (*self.split(convolved), gate, beta)),
            A_log=self.A_log,
            g_bias=self.dt_bias,
            lower_bound=self.gate_lower_bound,
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=starts,
        )
        return outputs[0], states
