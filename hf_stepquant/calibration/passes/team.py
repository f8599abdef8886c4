"""The processes that share a calibration under `accelerate launch` or `torchrun`."""

import os
from typing import Any

import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from ...model.sharding import is_whole


class Team:
    """Processes that each hold a whole model take every `size`-th sample. Any other process is a team of one."""

    def __init__(self, model: Any) -> None:
        self.rank, self.size = 0, 1
        if not dist.is_available() or not is_whole(model):
            return
        if not dist.is_initialized() and "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            PartialState(cpu=model.device.type == "cpu")
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of every process's `tensor`, added in one order so that all of them get the same plan."""
        if self.size == 1:
            return tensor
        parts = [tensor] * self.size
        dist.all_gather_object(parts, tensor)
        return sum(parts[1:], parts[0])
