import contextlib
import functools
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

import hf_stepquant as sq
from hf_stepquant_engine import Settings
from hf_stepquant_vllm.capacity import predict_capacity

from ..helpers import ASSETS
from ..plain_decoding import exact_log_probabilities

SETTINGS = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**25, "max_model_len": 1536, "enforce_eager": True}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@contextlib.contextmanager
def engine(folder, stepquant=True, **options):
    extra = {"additional_config": {"stepquant": stepquant}} if stepquant else {}
    # vLLM would collect garbage many times, for a second each, and these models are too small to need it.
    with mock.patch("gc.collect"):
        llm = LLM(folder, **{**SETTINGS, "disable_log_stats": False, **extra, **options})
    try:
        yield llm
    finally:
        with mock.patch("gc.collect"):
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def counted(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


@functools.cache
def _text():
    return AutoTokenizer.from_pretrained(ASSETS / "gdn")((ASSETS / "heldout.txt").read_text("utf-8")[:60_000]).input_ids


def prompts(lengths=(1, *range(20, 320, 20), *range(430, 510, 6), 602, 699)):
    """A mean error moves by 10% between sets of 8 prompts. Many of these pass the end of the first block, at 512."""
    return [_text()[400 * index :][:length] for index, length in enumerate(lengths)]


def complete(llm, token_ids, tokens=96):
    """`tokens` is one number, or one for each prompt."""
    lengths = tokens if isinstance(tokens, list) else [tokens] * len(token_ids)
    sampling = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, logprobs=0) for length in lengths]
    return llm.generate([{"prompt_token_ids": ids} for ids in token_ids], sampling, use_tqdm=False)


def log_probabilities(result):
    (output,) = result.outputs
    return torch.tensor([step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)])


@functools.cache
def _exact_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def reference(prompt, generated, folder=ASSETS / "gdn"):
    """The log-probabilities of the generated tokens, by transformers in FP32."""
    return exact_log_probabilities(_exact_model(folder), tuple(prompt), tuple(generated))


def mean_error(results, folder=ASSETS / "gdn"):
    errors = [log_probabilities(x) - reference(x.prompt_token_ids, x.outputs[0].token_ids, folder) for x in results]
    return float(torch.cat(errors).abs().mean())


def assert_capacity_is_as_predicted(llm, folder, state):
    core = llm.llm_engine.engine_core.engine_core
    config = core.vllm_config
    settings = Settings(
        config.cache_config.kv_cache_memory_bytes,
        config.model_config.max_model_len,
        device="cpu",
        tensor_parallel=config.parallel_config.tensor_parallel_size,
        drafts=config.speculative_config.num_speculative_tokens if config.speculative_config else 0,
        prefix_caching=config.cache_config.enable_prefix_caching,
        kv_cache_dtype=config.cache_config.cache_dtype,
    )
    predicted = predict_capacity(AutoConfig.from_pretrained(folder), sq.QuantPlan.from_pretrained(folder), settings)
    concurrency = get_max_concurrency_for_kv_cache_config(config, core.scheduler.kv_cache_config)
    assert predicted[state]["max_concurrency"] == concurrency
    assert {group.kv_cache_spec.block_size for group in core.scheduler.kv_cache_config.kv_cache_groups} >= {
        predicted[state]["block_size"]
    }
