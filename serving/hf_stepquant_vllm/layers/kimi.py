"""The Kimi Delta Attention layers of Kimi-Linear, Kimi K3, GLM-5.3-Flash and Ling 3."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.distributed import get_tensor_model_parallel_rank

from hf_stepquant_engine import Bounds
from hf_stepquant_kernels import Gates

from .mixin import PackedMixin


class PackedKimiLayer(PackedMixin):
    def convolution_activation(self) -> str:
        """Whatever the config's `hidden_act` is."""
        return "silu"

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
        return Gates(self.A_log.view(-1), self.dt_bias, self.gate_lower_bound)

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        from vllm.models.kimi_k3.nvidia.ops.third_party.kda import chunk_kda_with_fused_gate

        convolved, gate, beta = inputs
        outputs, states = chunk_kda_with_fused_gate(
            *(tensor[None] for tensor in (*self.split(convolved), gate, beta)),
            A_log=self.A_log.view(-1),
            g_bias=self.dt_bias,
            lower_bound=self.gates().floor,
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=starts,
        )
        return outputs[0], states


class PackedGlmLayer(PackedKimiLayer):
    @eager_break_during_capture
    def _forward(self, qkv_proj_states: Tensor, g1: Tensor, beta: Tensor, core_attn_out: Tensor, g2: Tensor) -> None:
        self.advance(qkv_proj_states, g1[0], beta[0], core_attn_out[0])

    def gates(self) -> Gates:
        return Gates(self.A_log.view(-1), self.dt_bias, self.kda_lower_bound)


class PackedLingLayer(PackedKimiLayer):
    def __init__(self, *arguments: Any, layer_id: int, **keywords: Any) -> None:
        self.layer_idx, self.tp_rank = layer_id, get_tensor_model_parallel_rank()
        super().__init__(*arguments, layer_id=layer_id, **keywords)

    def forward(self, hidden_states: Tensor, positions: Tensor, output: Tensor) -> None:
        """The stock layer would apply the gates first, and part the query, key and value. Our kernels do both."""
        heads = self.local_num_heads, self.head_dim
        if self.separate_b_proj:
            inputs, beta = self.qkv_proj(hidden_states)[0], self.b_proj(hidden_states)[0]
        else:
            inputs, beta = self.qkvb_proj(hidden_states)[0].tensor_split([-heads[0]], dim=1)
        gate, norm_gate = (project(hidden_states)[0].unflatten(1, heads) for project in (self.f_proj, self.g_proj))
        outputs = torch.zeros_like(gate)  # Compilers skip the operator, which calls `_forward`.
        torch.ops.vllm.bailing_v3_kda_attention(inputs, inputs, inputs, gate, beta, outputs, self.prefix)
        output[:] = self.o_proj(self.o_norm(outputs[None], norm_gate)[0].flatten(1))[0]

    def _forward(self, q_proj_states: Tensor, g1: Tensor, beta: Tensor, core_attn_out: Tensor, **_: Tensor) -> None:
        self.advance(q_proj_states, g1, beta, core_attn_out)

    def convolution_weights(self) -> tuple[Tensor, None]:
        return torch.cat([part.weight for part in (self.q_conv1d, self.k_conv1d, self.v_conv1d)]).flatten(1), None

    def gates(self) -> Gates:
        return Gates(self.A_log.view(-1), self.dt_bias, self.lower_bound if self.safe_gate else None)
