"""The bytes that an engine holds for one request and one layer, in place of the dense state.

Without drafts, a frame is a page. With k drafts it also keeps the records of the k + 1 tokens that were last verified,
so that drafts need no more of the pool. The next step learns how many were accepted, and commits those.

    frame   ┌ row 0     marker (0, pending)
            │ …
            │ row k     marker (k, pending), then
            │           the page
            └           records  [k + 1, Hv, bytes]

Between steps, vLLM's prefix cache may copy a frame to stand for the state after 1 + b of those tokens, without saying
what b was. So the plugin declares a frame to be a convolution state, which vLLM copies without its first b rows. The
marker that ends up in row 0 then gives b, and the next step moves the rest back.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_stepquant import QuantPlan
from hf_stepquant_kernels.geometry import round_up

ROW_NBYTES = 2048
_MARKER_NBYTES = 16


class Frame(NamedTuple):
    """`record_nbytes` covers all the heads of one token."""

    page_nbytes: int
    record_nbytes: int
    drafts: int

    @classmethod
    def of(cls, plan: QuantPlan, tensor_parallel: int, drafts: int) -> "Frame":
        """The frame of the largest page, for an engine that gives all layers and all processes one size."""
        shares = [(rank, tensor_parallel) for rank in range(tensor_parallel)]
        specs = [plan.layout(i, torch.device("cpu"), share).spec for i in plan.shape.layers for share in shares]
        record_nbytes = specs[0].geometry.value_heads * specs[0].record_offsets.end
        return cls(round_up(max(spec.page_nbytes for spec in specs), 16), record_nbytes, drafts)

    @property
    def page_start(self) -> int:
        return self.drafts * ROW_NBYTES + _MARKER_NBYTES if self.drafts else 0

    @property
    def records_start(self) -> int:
        return self.page_start + self.page_nbytes

    @property
    def end(self) -> int:
        return self.records_start + ((self.drafts + 1) * self.record_nbytes if self.drafts else 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return (round_up(self.end, ROW_NBYTES) // ROW_NBYTES, ROW_NBYTES) if self.drafts else (self.end,)

    def pages(self, frames: Tensor) -> Tensor:
        return frames.flatten(1)[:, self.page_start : self.records_start]

    def records(self, frames: Tensor) -> Tensor:
        """uint8 `[frames, k + 1, record_nbytes]`."""
        return frames.flatten(1)[:, self.records_start : self.end].unflatten(1, (self.drafts + 1, -1))

    def markers(self, frames: Tensor) -> Tensor:
        """int32 `[frames, k + 1, 2]`."""
        return frames.view(torch.int32)[:, : self.drafts + 1, :2]
