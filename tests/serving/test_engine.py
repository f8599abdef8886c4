import pytest
import torch

from .engines import (
    DRAFTS,
    assert_capacity_is_as_predicted,
    complete,
    counted,
    engine,
    log_probabilities,
    mean_error,
    prompts,
)


def states(llm):
    """The dtype of each delta-rule layer's second state, in each process."""

    def look(worker):
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        return {str(layer.kv_cache[1].dtype) for layer in layers if hasattr(layer, "conv1d")}

    return set().union(*llm.collective_rpc(look))


def packed_layers(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "frame")]


@pytest.fixture(scope="module")
def allowed(models):
    """Both families compute one function, and the stock engine's error on it comes from BF16."""
    with engine(models["qwen3_5"], stepquant=False, mamba_ssm_cache_dtype="float32") as llm:
        assert states(llm) == {"torch.float32"}
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "fp32")
        return 1.25 * mean_error(complete(llm, prompts()))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_chunked_prompts_and_cached_prefixes_are_as_exact_as_stock(models, allowed, family):
    with engine(models[family], max_num_batched_tokens=200, max_num_seqs=20) as llm:
        assert states(llm) == {"torch.uint8"}
        assert_capacity_is_as_predicted(llm, models[family], "packed")
        assert mean_error(complete(llm, prompts())) < allowed
        again = complete(llm, prompts())
    assert sum(result.num_cached_tokens for result in again) >= 1024
    assert mean_error(again) < allowed


def test_a_request_gives_the_same_alone_and_in_a_crowd(models, allowed):
    with engine(models["qwen3_5"], enable_prefix_caching=False) as llm:
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "packed")
        crowd, alone = complete(llm, prompts(), 32)[::4], [complete(llm, [prompt], 32)[0] for prompt in prompts()[::4]]
    differences = []
    for one, other in zip(crowd, alone, strict=True):
        same = (torch.tensor(one.outputs[0].token_ids) == torch.tensor(other.outputs[0].token_ids)).cummin(0).values
        differences.append((log_probabilities(one) - log_probabilities(other))[same].abs())
    assert len(torch.cat(differences)) > 8 * 24  # Rounding may break a tie between two tokens either way.
    assert torch.cat(differences).mean() < allowed


def test_preempted_requests_resume_on_recycled_pages(models, allowed):
    with engine(models["qwen3_5"], num_gpu_blocks_override=40, max_model_len=1024) as llm:
        for layer in packed_layers(llm):
            layer.kv_cache[1][1:] = 255
        results = complete(llm, prompts())
        assert counted(llm, "num_preemptions") > 0
    assert mean_error(results) < allowed


def test_drafts_are_as_exact_as_stock_and_take_no_pages(models, allowed):
    with engine(
        models["qwen3_5"], speculative_config=dict(DRAFTS), enable_prefix_caching=False, max_num_seqs=20
    ) as llm:
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "packed")
        assert mean_error(complete(llm, prompts())) < allowed
        assert 500 < counted(llm, "spec_decode_num_accepted_tokens") < counted(llm, "spec_decode_num_draft_tokens")


def test_a_one_token_prompt_that_joins_drafting_requests_starts_from_nothing(models, allowed):
    options = {"speculative_config": dict(DRAFTS), "enable_prefix_caching": False, "max_num_seqs": 2}
    with engine(models["qwen3_5"], **options) as llm:
        for layer in packed_layers(llm):
            layer.kv_cache[0][1:], layer.kv_cache[1][1:] = torch.nan, 255
        # Each short request waits for a free place, and so joins the long one in a step of its own.
        _, *joined = complete(llm, prompts([40, *[1] * 8]), [400, *[32] * 8])
    assert mean_error(joined) < 2 * allowed  # Twice, since these are only 256 tokens.


def test_a_state_that_is_cached_among_drafts_stands_for_the_right_token(models, allowed):
    """vLLM copies a state as it passes token 640, and the second turns start from those copies. Its kernel for that is
    interpreted, so there are few tokens, and more room for chance."""
    repeating = [(32 * prompt)[-length:] for length, prompt in enumerate(prompts([20] * 4), 630)]
    with engine(models["qwen3_5"], speculative_config=dict(DRAFTS), prefix_cache_retention_interval=640) as llm:
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "packed")
        first = complete(llm, repeating, 16)
        second = complete(llm, [[*x.prompt_token_ids, *x.outputs[0].token_ids][:641] for x in first], 4)
    assert [result.num_cached_tokens for result in second] == [640] * 4
    assert max(mean_error(first), mean_error(second)) < 2 * allowed


def test_the_prediction_holds_for_a_bf16_state_with_drafts(models):
    options = {"speculative_config": dict(DRAFTS), "mamba_ssm_cache_dtype": "bfloat16"}
    with engine(models["qwen3_5"], stepquant=False, **options) as llm:
        assert states(llm) == {"torch.bfloat16"}
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "bf16")


def test_compiled_mode(models, allowed):
    with engine(models["qwen3_5"], enforce_eager=False) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.mode > 0
        assert mean_error(complete(llm, prompts())) < allowed


def test_two_processes_each_hold_their_heads(models, allowed, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with engine(models["qwen3_5"], tensor_parallel_size=2) as llm:
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "packed")
        assert mean_error(complete(llm, prompts())) < allowed
