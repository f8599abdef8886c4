"""From vLLM's config to a plan, or to an error that names what cannot be served."""

import os
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from hf_stepquant import QuantPlan
from hf_stepquant.plan import StateShape
from hf_stepquant.plan.budget import uncalibrated_plan
from hf_stepquant.seam import check_shape, marked_digest

from . import OPTION, option_of
from .families import served_shape
from .frame import Frame

logger = init_logger("vllm.stepquant")

_NOTABLE_WASTE = 1.01


def _refuse_options(config: Any, shape: StateShape) -> None:
    cache, drafting, processes = config.cache_config, config.speculative_config, config.parallel_config
    refused = {
        f"the {current_platform.device_name} platform": not (current_platform.is_cuda() or current_platform.is_cpu()),
        "kimi_linear on the CPU": shape.geometry.gate == "kda" and current_platform.is_cpu(),
        f"--model-impl {config.model_config.model_impl}": config.model_config.model_impl not in ("auto", "vllm"),
        "--use-replayssm": cache.use_replayssm,
        "--mamba-cache-mode all": getattr(cache, "mamba_cache_mode", None) == "all",
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        f"--tensor-parallel-size {processes.tensor_parallel_size} for {shape.geometry.key_heads} key heads": (
            shape.geometry.key_heads % processes.tensor_parallel_size
        ),
        "drafts under VLLM_SSM_CONV_STATE_LAYOUT=DS": drafting is not None and is_conv_state_dim_first(),
        "a draft model that has a recurrent state": (
            drafting is not None and drafting.method == "draft_model" and drafting.draft_model_config.is_hybrid
        ),
    }
    if names := [name for name, applies in refused.items() if applies]:
        raise ValueError(f'STEPQuant cannot serve {", or ".join(names)}. Change that, or leave out "{OPTION}".')


def _own_plan(model: Any, shape: StateShape) -> QuantPlan:
    if (digest := marked_digest(model.hf_text_config)) is None:
        return uncalibrated_plan(shape)
    plan = QuantPlan.from_pretrained(model.model, revision=model.revision, token=model.hf_token)
    if plan.digest != digest:
        raise ValueError(
            f"The plan in '{model.model}' is not the one that its config names. Calibrate again, or name the plan to "
            f'use: {{"{OPTION}": "FOLDER"}}.'
        )
    return plan


def load(config: Any) -> tuple[QuantPlan, Frame]:
    option, model = option_of(config), config.model_config
    if option is not True and not (isinstance(option, str | os.PathLike) and option):
        raise ValueError(f'"{OPTION}" takes true, or the folder or Hub id of a plan, and not {option!r}.')
    shape = served_shape(model.hf_text_config)
    _refuse_options(config, shape)
    plan = _own_plan(model, shape) if option is True else QuantPlan.from_pretrained(option, token=model.hf_token)
    check_shape(plan, shape)
    drafts = 0 if config.speculative_config is None else config.speculative_config.num_speculative_tokens
    return plan, Frame.of(plan, config.parallel_config.tensor_parallel_size, drafts)


def _is_for_the_drafter(config: Any) -> bool:
    drafting = config.speculative_config
    if drafting is None:
        return False
    return config.model_config.hf_text_config.model_type != drafting.target_model_config.hf_text_config.model_type


def check_once(config: Any) -> None:
    """Fail before any worker starts, and say what the plan costs. vLLM derives more configs from the first."""
    model = config.model_config
    if model is None or getattr(model, "config_updated", False) or _is_for_the_drafter(config):
        return
    plan, frame = load(config)
    shape, processes = plan.shape, config.parallel_config.tensor_parallel_size
    held = 8 * frame.page_nbytes * processes / shape.geometry.values
    if not plan.calibration:
        logger.warning(
            "This model has no STEPQuant plan, so its state uses 8-bit codes (%.1f bits a value). For a smaller state, "
            "run hf-stepquant calibrate --equal-layers.",
            held,
        )
    elif held > _NOTABLE_WASTE * plan.bits_per_value:
        logger.warning(
            "vLLM gives every layer the page of the widest, so this STEPQuant plan of %.2f bits a value takes %.2f, "
            "and wastes %.0f%% of that. A plan from hf-stepquant calibrate --equal-layers wastes none.",
            plan.bits_per_value,
            held,
            100 * (1 - plan.bits_per_value / held),
        )
    else:
        logger.info("STEPQuant packs the recurrent state at %.2f bits a value.", held)
