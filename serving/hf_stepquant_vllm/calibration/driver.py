"""Starting vLLM for a calibration, and taking its workers through one."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import vllm
from torch import Tensor
from transformers.utils.logging import tqdm
from vllm.entrypoints.cli.serve import make_arg_parser, run_headless
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hf_stepquant import QuantPlan
from hf_stepquant.calibration.passes.sums import Sample, Sums
from hf_stepquant.calibration.passes.team import Team
from hf_stepquant.calibration.runner import Runner
from hf_stepquant.model.families import state_shape
from hf_stepquant.model.likeness import LAYERS

from .. import CALIBRATING, OPTION
from . import jobs, worker

# Each step is one whole prompt that starts from nothing, and Python runs in each layer.
_SETTINGS = {
    **dict.fromkeys(("enforce_eager", "language_model_only", "disable_log_stats"), True),
    **dict.fromkeys(("enable_prefix_caching", "async_scheduling", "use_replayssm", "enable_dbo"), False),
    **dict.fromkeys(("speculative_config", "kv_transfer_config", "kv_offloading_size"), None),
    **dict.fromkeys(("long_prefill_token_threshold", "ubatch_size", "api_server_count"), 0),
    "max_num_seqs": 1,
}


def parse(model: str, arguments: Sequence[str]) -> Any:
    """The options of `vllm serve`."""
    parsed = make_arg_parser(FlexibleArgumentParser("hf-stepquant calibrate --in-vllm")).parse_args([model, *arguments])
    if parsed.data_parallel_size > 1:
        raise ValueError(
            "Calibration reads one prompt at a time. Make --data-parallel-size part of the tensor-parallel size."
        )
    parsed.model = model
    return parsed


@contextlib.contextmanager
def started(parsed: Any, config: Any, longest: int) -> Iterator["VllmRunner"]:
    """`longest` is the most tokens of a prompt. On any machine but the first, this serves that one and then exits."""
    extra = {name: value for name, value in (parsed.additional_config or {}).items() if name != OPTION}
    sizes = dict.fromkeys(("max_model_len", "max_num_batched_tokens"), longest + 1)
    vars(parsed).update(_SETTINGS, **sizes, additional_config=extra | {CALIBRATING: True})
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Only an engine in this process can be sent Python objects.
    if parsed.node_rank:
        run_headless(parsed)
        raise SystemExit
    engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs.from_cli_args(parsed))
    try:
        yield VllmRunner(engine, config)
    finally:
        if parsed.nnodes > 1:
            with contextlib.suppress(RuntimeError, TimeoutError):  # A dead engine's own error is the one to show.
                engine.collective_rpc(worker.leave, timeout=10)
        engine.engine_core.shutdown()


class VllmRunner(Runner):
    def __init__(self, engine: Any, config: Any) -> None:
        self._engine, self._requests = engine, itertools.count()
        self.config, self.name, self.shape, self.team = config, engine.model_config.model, state_shape(config), Team()
        self._workers = self._call(worker.describe)
        if (layers := sorted({index for _, signs in self._workers for index in signs})) != [*self.shape.layers]:
            raise ValueError(f"vLLM has built the recurrent layers {layers}, and the config gives {self.shape}.")

    def _call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._engine.collective_rpc(function, args=arguments)

    def _read(self, token_ids: Tensor, subject: Any) -> Any:
        """One prompt. Returns what the first worker that has anything makes of it."""
        self._call(worker.start, len(token_ids), subject)
        prompt, sampling = {"prompt_token_ids": token_ids.tolist()}, {"temperature": 0, "detokenize": False}
        self._engine.add_request(str(next(self._requests)), prompt, vllm.SamplingParams(max_tokens=1, **sampling))
        while self._engine.has_unfinished_requests():
            self._engine.step()
        errors, found = zip(*self._call(worker.finish), strict=True)
        if error := next(filter(None, errors), None):
            raise error
        return next((each for each in found if each is not None), None)

    def _results(self) -> list[Tensor]:
        """End the job, and join the workers' tensors into `[layers, Hv, ...]`. vLLM numbers workers by their heads."""
        results = self._call(worker.give, None)
        by_layer = (
            [torch.cat(parts) for parts in zip(*(x[place].values() for x in results if place in x), strict=True)]
            for place in range(len(self.shape.layers))
        )
        return [torch.stack(each) for each in zip(*by_layer, strict=True)]

    def weight_signs(self) -> str | None:
        signs = {index: text for rank, own in self._workers if not rank for index, text in own.items()}
        return "".join(signs[index] for index in self.shape.layers[:LAYERS])

    def summed(self, sums: Sums, samples: Iterable[Sample]) -> list[Tensor]:
        self._call(worker.give, jobs.Summing(sums))
        for sample in samples:
            self._read(sample.token_ids, sample._replace(token_ids=sample.token_ids[:0].clone()))
        return self._results()

    def column_information(self, segments: Tensor, seed: int) -> Tensor:
        """Each kind's segments lie end to end, since every layer takes a reading of its own."""
        found, layers = [], range(len(self.shape.layers))
        for token_ids in segments.transpose(0, 1).flatten(1):
            self._call(worker.give, jobs.Probing(len(token_ids), seed))
            self._read(token_ids, None)
            progress = tqdm(layers, desc="Calibrating: heads", unit="layer")
            divergences = torch.stack([self._read(token_ids, place).mean() for place in progress])
            sent, by_unit = self._results()
            found.append(by_unit * (divergences / sent.sum((1, 2))).nan_to_num(0, 0)[:, None, None])
        return torch.stack(found)

    def replay(
        self, token_ids: Tensor, ends: Sequence[int], formats: Sequence[QuantPlan | str], advance: Callable[..., Any]
    ) -> Tensor:
        self._call(worker.give, jobs.Replaying(ends, formats))
        rows = [[self._read(row, subject) for subject in (None, *range(len(formats)))][1:] for row in token_ids]
        advance(len(self.shape.layers))
        return torch.stack(list(map(torch.stack, rows)), dim=1)
