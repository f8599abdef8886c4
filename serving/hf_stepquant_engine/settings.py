"""The settings of an engine that decide how many requests fit."""

from typing import Any, NamedTuple

import torch

from hf_stepquant.plan import StateShape

from .families import attention_values


class Settings(NamedTuple):
    """`pool_nbytes` is what each process has for states and attention together."""

    pool_nbytes: int
    context: int
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    tensor_parallel: int = 1
    drafts: int = 0
    prefix_caching: bool = True
    kv_cache_dtype: str = "auto"

    def token_nbytes(self, text_config: Any, shape: StateShape) -> int:
        """Of one attention layer, in one process."""
        if not shape.can_share(self.tensor_parallel):
            raise ValueError(f"{self.tensor_parallel} processes cannot share {shape.geometry.key_heads} key heads.")
        itemsize = 1 if self.kv_cache_dtype.startswith("fp8") else self.dtype.itemsize
        return attention_values(text_config, self.tensor_parallel) * itemsize

    def report(self) -> dict[str, Any]:
        return {**self._asdict(), "dtype": str(self.dtype).removeprefix("torch.")}
