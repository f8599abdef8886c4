"""The processes that share a calibration under `accelerate launch` or `torchrun`."""

import os
from typing import Any

import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from ...model.sharding import is_whole


class Team:
    """Processes that each hold a whole model take every `size`-th sample. Any other process is a team of one."""

    def __init__(self, model: Any = None) -> None:
        self.rank, self.size = 0, 1
        if model is None or not dist.is_available() or not is_whole(model):
            return
        if not dist.is_initialized() and "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            PartialState(cpu=model.device.type == "cpu")
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def total(self, tensors: list[Tensor]) -> list[Tensor]:
        """The sums of every process's tensors, added in one order so that all of them get the same plan. A process
        that had no sample has none."""
        parts = [tensors] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, tensors)
        return [sum(others, first) for first, *others in zip(*filter(None, parts), strict=True)]
