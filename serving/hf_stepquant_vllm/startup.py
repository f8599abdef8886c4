"""From vLLM's config to a plan, or to an error that names what cannot be served."""

from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from hf_stepquant import QuantPlan
from hf_stepquant.plan import StateShape
from hf_stepquant.plan.check import has_failed
from hf_stepquant_engine import Frame, load_plan, publish
from hf_stepquant_engine.families import served_shape

from . import OPTION, option_of
from .reporting import gain_of, waste_of

logger = init_logger("vllm.stepquant")


def _refuse_options(config: Any, shape: StateShape) -> None:
    cache, drafting, processes = config.cache_config, config.speculative_config, config.parallel_config
    refused = {
        f"the {current_platform.device_name} platform": not (current_platform.is_cuda() or current_platform.is_cpu()),
        "kimi_linear on the CPU": shape.model_type == "kimi_linear" and current_platform.is_cpu(),
        f"--model-impl {config.model_config.model_impl}": config.model_config.model_impl not in ("auto", "vllm"),
        "--enable-dbo or --ubatch-size": processes.use_ubatching,
        "--use-replayssm": cache.use_replayssm,
        "VLLM_BATCH_INVARIANT=1": envs.VLLM_BATCH_INVARIANT,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        f"--tensor-parallel-size {processes.tensor_parallel_size} for {shape.geometry.key_heads} key heads": (
            not shape.can_share(processes.tensor_parallel_size)
        ),
        "drafts under VLLM_SSM_CONV_STATE_LAYOUT=DS": drafting is not None and is_conv_state_dim_first(),
        "a draft model that has a recurrent state": (
            drafting is not None and drafting.method == "draft_model" and drafting.draft_model_config.is_hybrid
        ),
    }
    if names := [name for name, applies in refused.items() if applies]:
        raise ValueError(f'STEPQuant cannot serve {", or ".join(names)}. Change that, or leave out "{OPTION}".')


def backend() -> str:
    return "cpu" if current_platform.is_cpu() else "triton"


def load(config: Any) -> tuple[QuantPlan, Frame]:
    model = config.model_config
    shape = served_shape(model.hf_text_config)
    _refuse_options(config, shape)
    plan = load_plan(option_of(config), shape, model.model, model.hf_text_config, model.revision, model.hf_token)
    # As in vLLM's convolution states, there is room for drafts even in an engine that never verifies them.
    drafts = config.num_speculative_tokens
    return plan, Frame.of(plan, config.parallel_config.tensor_parallel_size, drafts)


def _is_for_the_drafter(config: Any) -> bool:
    drafting = config.speculative_config
    if drafting is None:
        return False
    return config.model_config.hf_text_config.model_type != drafting.target_model_config.hf_text_config.model_type


def check_once(config: Any) -> None:
    """Fail before any worker starts, and say what the plan wastes. vLLM derives more configs from the first."""
    model = config.model_config
    if model is None or getattr(model, "config_updated", False) or _is_for_the_drafter(config):
        return
    plan, frame = load(config)
    publish(plan, backend())
    if warning := waste_of(config, plan, frame.page_nbytes):
        logger.warning(warning)


def announce(config: Any, kv_cache_config: Any) -> None:
    plan = load(config)[0]
    (logger.warning if has_failed(plan.check) else logger.info)(gain_of(config, plan, kv_cache_config))
