"""Write the report that `../agents.py` describes to the path that is given. Run it under `scripts/run without-gpu`."""

import functools
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig
from vllm import SamplingParams

from hf_stepquant.model.patching import wrap
from hf_stepquant_engine import Settings
from hf_stepquant_vllm.capacity import fitted_plan

from .. import agents
from . import conftest  # noqa: F401  It keeps the engine in this process.
from .engines import engine
from .platform.worker import PtxWorker


def load_no_model(stock, worker, *arguments, **keywords):
    stock(worker, *arguments, **keywords)
    model = worker.get_model()
    model.lm_head.weight.data.zero_()
    model.forward = lambda positions, **_: model.lm_head.weight.new_zeros(positions.shape[-1], 32)


def measure(folder, is_packed, host_gib):
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 24576, "max_num_seqs": 1}
    options |= {"kv_cache_memory_bytes": agents.DEVICE_GIB * 2**30 // agents.SCALE, "max_num_batched_tokens": 8192}
    options |= {"kv_offloading_size": host_gib / agents.SCALE, "mamba_ssm_cache_dtype": "bfloat16"}
    with engine(folder, is_packed and str(folder), **options) as llm:
        one = SamplingParams(temperature=0, max_tokens=1)
        return agents.hit_rates(lambda ids: llm.generate([ids], one, use_tqdm=False)[0].num_cached_tokens)


if __name__ == "__main__":
    wrap(PtxWorker, "load_model", load_no_model)
    with tempfile.TemporaryDirectory() as name:
        statistics = agents.write_model(folder := Path(name), is_scaled=True)
        fitted_plan(AutoConfig.from_pretrained(folder), statistics, 6, None, Settings(0, 1)).save_pretrained(folder)
        agents.report(functools.partial(measure, folder), sys.argv[1])
