"""What every backend for recurrent layers needs in order to work on packed pages."""

from typing import Any

import torch
from sglang.kernels.ops.mamba.mamba_state_scatter_triton import track_mamba_states_all_layers
from torch import Tensor

from hf_stepquant import QuantPlan
from hf_stepquant_engine import Frame, Prompts, States, states_for
from hf_stepquant_kernels import Requests

PADDING = 0  # SGLang gives no request this slot. It pads graphs with −1, which the kernels skip too.


def kernels_for(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "triton"


class PackedBackend:
    """Comes before a stock backend among a class's bases."""

    forward_metadata: Any
    state_pool: Any
    req_to_token_pool: Any
    states: States
    flashinfer: Any = None  # FlashInfer's kernel for prompts, where SGLang has chosen that

    def supports_prefill_graph_extend(self) -> bool:
        return False

    def bind(self, plan: QuantPlan, share: tuple[int, int]) -> None:
        self.pages: dict[int, Tensor] = self.state_pool.stepquant_pages
        device, most = self.state_pool.mamba_cache.temporal.device, self.req_to_token_pool.size
        self.states = states_for(kernels_for(device), device)(plan, Frame.of(plan, share[1], 0), share, device, most)
        self.accept_count = self._fused_chain_verify_fn = None  # KDA's fused kernels for drafts read floats.
        nobody = Prompts(slice(0), Requests(torch.tensor([PADDING], device=device), padding=PADDING), ())
        for layer, pages in self.pages.items():
            self.states.bind(layer, pages)
        # Compile and check the kernels for prompts now. SGLang runs those for steps itself, before it captures them.
        self.states.run_chunk(self.states.layouts[layer], pages, nobody, lambda _, dense: (dense, dense))
        if getattr(self.state_pool.mamba_cache, "intermediate_ssm", None) is not None:  # And those that take drafts in.
            slots = torch.full((1,), PADDING, dtype=torch.int32, device=device)
            self.commit(slots, slots - 1, None, None)

    def commit(self, slots: Tensor, steps: Tensor, track_slots: Tensor | None, track_steps: Tensor | None) -> None:
        """Take in each request's drafts up to `steps`. A `track_steps` of 0 or more asks for a checkpoint there."""
        cache = self.state_pool.mamba_cache
        if not len(slots):
            return
        if track_slots is not None and track_steps is not None:  # A checkpoint starts from the pages as they still are.
            track_mamba_states_all_layers(
                cache.conv[0], cache.temporal, slots, track_steps >= 0, track_slots, len(slots)
            )
            self.states.commit(
                self.pages, cache.intermediate_ssm, Requests(track_slots, padding=PADDING), track_steps + 1
            )
        self.states.commit(self.pages, cache.intermediate_ssm, Requests(slots, padding=PADDING), steps + 1)
