import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_stepquant_vllm import worker
from hf_stepquant_vllm.model import PackedModel

from ..ptx import on_ptx
from .cuda_layers import cuda_kernels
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
from .fp8_attention import use_fp8_attention


def states(llm):
    """The dtype of each recurrent layer's second state, in each process."""

    def look(worker):
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        return {str(layer.kv_cache[1].dtype) for layer in layers if hasattr(layer, "conv1d")}

    return set().union(*llm.collective_rpc(look))


def packed_layers(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "packed")]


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
    """vLLM copies a state as it passes token 640, and the second turns start from those copies. Its kernel for that
    runs as PTX, so there are few tokens, and more room for chance."""
    repeating = [(32 * prompt)[-length:] for length, prompt in enumerate(prompts([20] * 4), 630)]
    options = {"speculative_config": dict(DRAFTS), "prefix_cache_retention_interval": 640}
    with on_ptx("80"), engine(models["qwen3_5"], **options) as llm:
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "packed")
        first = complete(llm, repeating, 16)
        second = complete(llm, [[*x.prompt_token_ids, *x.outputs[0].token_ids][:641] for x in first], 4)
    assert [result.num_cached_tokens for result in second] == [640] * 4
    assert max(mean_error(first), mean_error(second)) < 2 * allowed


@pytest.fixture(scope="module")
def with_mtp(models, tmp_path_factory):
    """The model's last layer also serves as a head that predicts the token after next, from the newest alone."""
    folder = shutil.copytree(models["qwen3_5"], tmp_path_factory.mktemp("mtp"), dirs_exist_ok=True)
    weights, config = load_file(folder / "model.safetensors"), json.loads(Path(folder, "config.json").read_text())
    last, hidden = f"layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
    head = {f"layers.0.{name.partition(last)[2]}": x.clone() for name, x in weights.items() if last in name}
    head |= {f"{name}.weight": torch.zeros(hidden) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["fc.weight"] = torch.eye(hidden, 2 * hidden)
    save_file(weights | {f"mtp.{name}": x for name, x in head.items()}, folder / "model.safetensors", {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return str(folder)


def test_mtp_drafts_are_as_exact_as_stock(with_mtp, allowed):
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "enable_prefix_caching": False}
    with engine(with_mtp, **options) as llm:
        assert states(llm) == {"torch.uint8"}
        assert mean_error(complete(llm, prompts(), 48)) < allowed
        assert 20 < counted(llm, "spec_decode_num_accepted_tokens") < counted(llm, "spec_decode_num_draft_tokens")


def test_an_fp8_attention_cache_costs_no_more_than_it_does_stock(models, monkeypatch):
    use_fp8_attention(monkeypatch)
    with engine(models["qwen3_5"], False, kv_cache_dtype="fp8", mamba_ssm_cache_dtype="float32") as llm:
        stock = mean_error(complete(llm, prompts(), 24))
    with engine(models["qwen3_5"], kv_cache_dtype="fp8") as llm:
        assert llm.llm_engine.vllm_config.cache_config.block_size > 512  # twice the tokens of a 16-bit block
        assert_capacity_is_as_predicted(llm, models["qwen3_5"], "packed")
        assert mean_error(complete(llm, prompts(), 24)) < 1.25 * stock < 0.05


@pytest.mark.parametrize("drafts", [None, DRAFTS], ids=["plain", "drafts"])
def test_the_cuda_layers_serve_a_trained_model_on_compiled_code(models, allowed, drafts, monkeypatch):
    monkeypatch.setattr(worker, "PackedModel", lambda plan, frame, _, most: PackedModel(plan, frame, "triton", most))
    options = {"speculative_config": drafts and dict(drafts), "enable_prefix_caching": False}
    with on_ptx("89") as report, cuda_kernels(), engine(models["qwen3_5"], **options) as llm:
        report.launches.clear()
        results = complete(llm, prompts([1, *range(8, 64, 8)]), 20)
    assert {"flush_kernel", "draft_kernel" if drafts else "step_kernel"} < {x.kernel.name for x in report.launches}
    assert mean_error(results) < 1.5 * allowed  # More room for chance, since these are only 160 tokens.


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
