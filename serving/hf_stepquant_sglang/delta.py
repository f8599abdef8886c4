"""SGLang's backends for delta-rule layers, on packed pages.

The stock backends still run the convolution and keep its states. They then call a dispatcher for the recurrence, and
that is what the plugin replaces.
"""

import itertools
from typing import Any

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend, GDNKernelDispatcher
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend, KDAKernelDispatcher
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend
from torch import Tensor

import hf_stepquant_kernels as kernels
from hf_stepquant_engine import Group, Prompts
from hf_stepquant_kernels import Gates, Requests, Token

from .backend import PADDING, PackedBackend
from .prompts import by_flashinfer, by_triton

_TRITON = LinearAttnKernelBackend.TRITON


class DeltaBackend(PackedBackend):
    stock_dispatcher: Any
    # Otherwise SGLang would copy the states of a step's prompts, and renumber their slots.
    requires_contiguous_prefill_state = False

    def _create_kernel_dispatcher(self, backends: Any) -> "Dispatcher":
        return Dispatcher(self, self.stock_dispatcher(_TRITON, _TRITON, _TRITON))

    def forward_decode(self, layer: Any, *arguments: Any, **keywords: Any) -> Any:
        # Kimi K3 and GLM offer their norm's gate to a fused kernel that reads floats. Without it, they run the norm.
        self.layer, layer._k3_onorm_gate = layer, None
        return super().forward_decode(layer, *arguments, **keywords)  # type: ignore[misc]

    def forward_extend(self, layer: Any, forward_batch: Any, *arguments: Any, **keywords: Any) -> Any:
        self.layer, self.lengths = layer, forward_batch.extend_seq_lens_cpu
        return super().forward_extend(layer, forward_batch, *arguments, **keywords)  # type: ignore[misc]

    def _track_mamba_state_extend(self, *_: Any, **__: Any) -> None:
        """Copy the checkpoints that lie at the end of a prompt. `Dispatcher.extend` has packed the others."""
        pages, metadata = self.pages[self.layer.layer_id], self.forward_metadata
        pages[metadata.track_ssm_final_dst] = pages[metadata.track_ssm_final_src]


class Dispatcher:
    """Takes the place of SGLang's dispatcher. Its methods get `[1, T, heads, ...]` tensors, and return one."""

    supports_packed_decode = supports_packed_decode_safe_gate = True
    # What the stock backends ask of a dispatcher, other than to run a kernel.
    _FACTS = (
        "extend_kernel",
        "effective_extend_kernel",
        "extend_uses_state_checkpoints",
        "prefill_backend",
        "verify_backend",
        "verify_kernel",
        "tree_verify_kernel",
        "verify_kernel_is_flashinfer",
        "verify_conv_update",
        "target_verify_supports_strided_qkv",
    )

    def __init__(self, backend: DeltaBackend, stock: Any) -> None:
        self._backend, self._stock = backend, stock
        vars(self).update({name: getattr(stock, name) for name in self._FACTS if hasattr(stock, name)})

    def _inputs(self, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor) -> tuple[Token, Gates, Tensor]:
        """The token with its projected gates, the gates' weights, and an empty output."""
        layer, geometry = self._backend.layer, next(iter(self._backend.states.layouts.values())).spec.geometry
        heads = value.shape[:2]
        token = Token(query, key, value, a.view(*heads, -1) if geometry.row_gate else a.view(heads), b.view(heads))
        return (
            token,
            Gates(layer.A_log.view(-1), layer.dt_bias.view(-1), layer.lower_bound),
            value.new_empty(value.shape),
        )

    def packed_decode(self, *, mixed_qkv: Tensor, a: Tensor, b: Tensor, cache_indices: Tensor, **_: Any) -> Tensor:
        """SGLang calls a query, key and value that lie side by side "packed"."""
        backend, layer = self._backend, self._backend.layer
        query, key = mixed_qkv[:, : 2 * layer.k_dim].unflatten(1, (2, layer.num_k_heads, -1)).unbind(1)
        value = mixed_qkv[:, 2 * layer.k_dim :].unflatten(1, (layer.num_v_heads, -1))
        token, gates, output = self._inputs(query, key, value, a, b)
        group = Group(slice(None), Requests(cache_indices, padding=PADDING))
        backend.states.advance(layer.layer_id, backend.pages[layer.layer_id], group, token, gates, output)
        if layer.layer_id == max(backend.pages):  # SGLang copies checkpoints of all layers just after this call.
            backend.states.end()
        return output[None]

    def target_verify(
        self, *, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, cache_indices: Tensor, **rest: Any
    ) -> Tensor:
        backend, index, records = self._backend, self._backend.layer.layer_id, rest["intermediate_states_buffer"]
        if rest["retrieve_parent_token"] is not None or q.shape[1] != len(cache_indices) * records.shape[1]:
            raise RuntimeError("A packed state verifies only chains of drafts that all have the configured length.")
        token, gates, output = self._inputs(q[0], k[0], v[0], a, b)
        requests = Requests(cache_indices, padding=PADDING)
        backend.states.verify(index, backend.pages[index], requests, token, gates, output, records)
        return output[None]

    def _pieces(self, tokens: int, prefix_lengths: Tensor) -> tuple[list[Prompts], Tensor | None]:
        """The step's prompts, a few at a time, and each one's slot for a checkpoint from its middle."""
        metadata = self._backend.forward_metadata
        if self._backend.layer.layer_id == min(self._backend.pages):
            requests = Requests(metadata.mamba_cache_indices, metadata.query_start_loc, prefix_lengths == 0, PADDING)
            prompts = Prompts(slice(0, tokens), requests, (0, *itertools.accumulate(self._backend.lengths)))
            pieces, slots = list(prompts.in_pieces(self._backend.states.most_prompts)), None
            if metadata.has_mamba_track_mask and metadata.track_ssm_h_dst.numel():
                slots = metadata.track_ssm_h_dst.new_full(prefix_lengths.shape, PADDING)
                slots[metadata.track_ssm_h_batch_src] = metadata.track_ssm_h_dst
            self._step = pieces, slots
        return self._step

    def extend(self, *, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **rest: Any) -> Any:
        """SGLang's own kernel for prompts, on dense `[N, Hv, V, K]` states."""
        backend, index = self._backend, self._backend.layer.layer_id
        states, pages, layout = backend.states, backend.pages[index], backend.states.layouts[index]
        pieces, track_slots = self._pieces(q.shape[1], rest["extend_prefix_lens"])
        options = {name: rest[name] for name in ("A_log", "dt_bias", "lower_bound", "beta_is_raw") if name in rest}

        def chunk(prompts: Prompts, dense: Tensor) -> tuple[Tensor, Tensor]:
            dense, inputs = dense.mT.contiguous(), [x[:, prompts.tokens] for x in (q, k, v, g, beta)]
            slots = torch.arange(len(dense), dtype=torch.int32, device=dense.device)
            pool = {"ssm_states": dense, "cache_indices": slots, "query_start_loc": prompts.requests.starts}
            chunks = None if track_slots is None else backend.forward_metadata.track_chunk_idx[prompts.rows]
            if backend.flashinfer is None:
                output, checkpoints = by_triton(self._stock, inputs, pool | options, chunks)
            else:
                output, checkpoints = by_flashinfer(backend.flashinfer, inputs, pool, chunks, prompts.bounds)
            if track_slots is not None and checkpoints is not None:
                whose = Requests(track_slots[prompts.rows], padding=PADDING)
                kernels.pack_into(pages, checkpoints.mT, layout, states.backend, whose)
            return output, dense.mT

        outputs = [states.run_chunk(layout, pages, prompts, chunk) for prompts in pieces]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        if "return_intermediate_states" not in rest:  # The two stock backends expect different results.
            return output, None, None
        return (output, None) if rest["return_intermediate_states"] else output


class PackedGDNBackend(DeltaBackend, GDNAttnBackend):
    stock_dispatcher = GDNKernelDispatcher

    def _create_kernel_dispatcher(self, backends: Any) -> Dispatcher:
        """Of the other kernels for prompts, only FlashInfer's takes FP32 states and gives checkpoints."""
        if backends.prefill.is_flashinfer():
            chosen = GDNKernelDispatcher(_TRITON, backends.prefill, _TRITON, ssm_state_dtype=torch.float32)
            self.flashinfer = chosen.extend_kernel
        return super()._create_kernel_dispatcher(backends)


class PackedKDABackend(DeltaBackend, KDAAttnBackend):
    stock_dispatcher = KDAKernelDispatcher


PACKED_BACKENDS = {GDNAttnBackend: PackedGDNBackend, KDAAttnBackend: PackedKDABackend}
