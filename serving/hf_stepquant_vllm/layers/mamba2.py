"""The Mamba2 layer of Nemotron-H, Granite 4 and Falcon-H1."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.mamba2_attn import compute_varlen_chunk_metadata

from hf_stepquant_engine import Bounds
from hf_stepquant_kernels import Gates

from .mixin import PackedMixin


@functools.lru_cache(64)  # All layers of a step ask for the same.
def _chunks_of(bounds: Bounds, size: int, device: torch.device) -> list[Tensor]:
    on_host = compute_varlen_chunk_metadata(torch.tensor(bounds, device="cpu"), size)
    return [async_tensor_h2d(table, device=device) for table in on_host]


class PackedMamba2Layer(PackedMixin):
    def __init__(self, *arguments: Any, prefix: str, **keywords: Any) -> None:
        # Falcon-H1 numbers its Mamba2 layers on from its last layer of attention.
        layers = keywords["model_config"].hf_text_config.num_hidden_layers
        self.layer_idx, self.tp_rank = extract_layer_index(prefix) % layers, get_tensor_model_parallel_rank()
        super().__init__(*arguments, prefix=prefix, **keywords)

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        sizes = self.tped_conv_size, self.tped_dt_size  # The gate comes before these, unless it is projected apart.
        inputs, dt = projected_states[:, -sum(sizes) :].split(sizes, dim=1)
        if not self.advance(inputs, dt, dt, output.unflatten(1, (-1, self.head_dim))):
            self.tune_in_fp32(self._warmup_ssd_kernels, projected_states)

    def gates(self) -> Gates:
        return Gates(self.A, self.dt_bias, skip=self.D)

    def split(self, convolved: Tensor) -> tuple[Tensor, ...]:
        value, key, query = self.split_hidden_states_B_C_fn(convolved)
        groups = (-1, self.ssm_state_size)
        return query.unflatten(1, groups), key.unflatten(1, groups), value.unflatten(1, (-1, self.head_dim))

    def chunk(self, *inputs: Tensor, states: Tensor, starts: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        (query, key, value), size = self.split(inputs[0]), self.model_config.get_mamba_chunk_size()
        output = value.new_empty(value.shape)
        if self.use_flashinfer_prefill:  # It updates a pool in place, and takes slot 0 for padding.
            pool, weights = torch.cat([states[:1], states]), (self.D_bf16(), self.dt_bias)
            slots = torch.arange(1, len(pool), dtype=torch.int32, device=pool.device)
            mamba_mixer2.mamba_chunk_scan_flashinfer(
                value, inputs[1], self.A, key, query, *weights, starts, output, pool, slots, slots > 0
            )
            return output, pool[1:]
        chunks = _chunks_of(bounds, size, starts.device)
        settings = {
            "dt_bias": self.dt_bias,
            "initial_states": states,
            "dt_softplus": True,
            "state_dtype": torch.float32,
        }
        return output, mamba_mixer2.mamba_chunk_scan_combined_varlen(
            value, inputs[1], self.A, key, query, size, starts, *chunks, output, self.D, **settings
        )
