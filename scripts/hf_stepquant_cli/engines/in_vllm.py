"""`calibrate --in-vllm`: the options of `vllm serve` say both how to run the model and what the plan is for."""

import contextlib
import importlib
import shlex
from collections.abc import Sequence
from typing import Any

from hf_stepquant.calibration.runner import Runner
from hf_stepquant.data.passages import LONGEST
from hf_stepquant_vllm.serve import check_plugin

from ..loading import Source
from .target import Target


class InVllm:
    def __init__(self, source: Source, target: Target, arguments: Sequence[str]) -> None:
        check_plugin()
        self._driver = importlib.import_module("hf_stepquant_vllm.calibration.driver")
        shared = {"dtype": source.dtype, "revision": source.revision, "kv-cache-dtype": target.kv_cache_dtype}
        shared |= {"tensor-parallel-size": str(target.tensor_parallel)}
        words = [f"--{name}={value}" for name, value in shared.items() if value not in (None, "auto", "1")]
        self._parsed = parsed = self._driver.parse(source.name, [*words, *arguments, "--skip-tokenizer-init"])
        self.source = source._replace(trust_tokenizer_code=source.trust_tokenizer_code or parsed.trust_remote_code)
        drafts = target.drafts or (parsed.speculative_config or {}).get("num_speculative_tokens", 0)
        self.target = target._replace(tensor_parallel=parsed.tensor_parallel_size, drafts=drafts)
        self._words = [*words, *arguments]

    def started(self, config: Any, seq_len: int) -> contextlib.AbstractContextManager[Runner]:
        return self._driver.started(self._parsed, config, max(seq_len, LONGEST))

    def serve_command(self, plan: str | None) -> str:
        words = ["hf-stepquant", "serve", self.source.name, *([] if plan is None else ["--plan", plan])]
        return shlex.join([*words, *self._words])
