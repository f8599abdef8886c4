"""Nemotron-H and Granite 4 in the real engine. `test_gpu_path` has their CUDA layer."""

import pytest

from ..mamba2_models import write_mamba2_models
from ..ptx import on_ptx
from .engines import DRAFTS, assert_capacity_is_as_predicted, complete, counted, engine, mean_error, prompts
from .test_engine import states

PROMPTS = (1, 2, *range(30, 330, 50), 380, 390, 520)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_mamba2_models(root := tmp_path_factory.mktemp("mamba2"), 8)
    return root


@pytest.fixture(scope="module", params=["nemotron_h", "granitemoehybrid"])
def served(request, root):
    """The folder, and the error allowed: with so few tokens, half as much again as stock's."""
    # On the CPU, stock vLLM fails where a prompt passes the end of a block, and Granite's are short.
    options = {"mamba_ssm_cache_dtype": "float32", "enable_prefix_caching": request.param == "nemotron_h"}
    with engine(folder := str(root / request.param), stepquant=False, **options) as llm:
        assert_capacity_is_as_predicted(llm, folder, "fp32")
        return folder, 1.5 * mean_error(complete(llm, prompts(PROMPTS), 32), folder)


def test_chunked_prompts_and_cached_prefixes_are_as_exact_as_stock(served):
    folder, allowed = served
    with engine(folder, max_num_batched_tokens=200, max_num_seqs=8) as llm:
        assert states(llm) == {"torch.uint8"}
        assert_capacity_is_as_predicted(llm, folder, "packed")
        first, again = (complete(llm, prompts(PROMPTS), 32) for _ in range(2))
    assert sum(result.num_cached_tokens for result in again) >= 512
    assert max(mean_error(first, folder), mean_error(again, folder)) < allowed


@pytest.mark.parametrize("served", ["nemotron_h"], indirect=True)
def test_drafts_and_a_state_that_is_cached_among_them_are_as_exact_as_stock(served):
    folder, allowed = served
    repeating = [(32 * prompt)[-length:] for length, prompt in enumerate(prompts([20] * 4), 374)]
    options = {"speculative_config": dict(DRAFTS), "prefix_cache_retention_interval": 384}
    with on_ptx("80"), engine(folder, **options) as llm:
        assert_capacity_is_as_predicted(llm, folder, "packed")
        first = complete(llm, repeating, 24)
        second = complete(llm, [[*x.prompt_token_ids, *x.outputs[0].token_ids][:385] for x in first], 8)
        assert 10 < counted(llm, "spec_decode_num_accepted_tokens") < counted(llm, "spec_decode_num_draft_tokens")
    assert [result.num_cached_tokens for result in second] == [384] * 4
    assert mean_error(first + second, folder) < 1.5 * allowed


def test_two_processes_each_hold_their_heads(served, monkeypatch):
    folder, allowed = served
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with engine(folder, tensor_parallel_size=2) as llm:
        assert_capacity_is_as_predicted(llm, folder, "packed")
        assert mean_error(complete(llm, prompts(PROMPTS), 32), folder) < allowed
