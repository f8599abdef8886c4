"""From SGLang's settings to a plan, or to an error that names what cannot be served."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_device, get_exec, get_model, get_spec, linear_attn_tp_size
from sglang.srt.utils import is_cpu, is_hip

from hf_stepquant import QuantPlan
from hf_stepquant_engine import load_plan
from hf_stepquant_engine.families import served_shape

from . import VARIABLE, option

_SWITCHES = (
    # These move one layer's state at a time, or lay it out in a way of their own.
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_flexkv",
    "enable_unified_cache_external_linker",
    "enable_pd_role_switch",
    "enable_unified_memory",
    "enable_page_major_kv_layout",
    # These read the state as floats.
    "enable_int8_mamba_checkpoint",
    "enable_linear_replayssm",
    "enable_linear_replayssm_spec",
    "enable_mis",
    "enable_nvidia_megakernel",
    # These split, trace or resize a step in ways that the layers do not follow.
    "enable_two_batch_overlap",
    "enable_prefill_cp",
    "enable_torch_compile",
    "speculative_adaptive",
    # This takes generated tokens as prompts, which would round the state at every step.
    "enable_mixed_chunk",
)
# What other options may be. None is an option that was left out.
_ALLOWED = {
    "disaggregation_mode": ("null",),
    "pp_size": (1,),
    "attn_cp_size": (1,),
    "speculative_algorithm": ("NGRAM", "NEXTN", "EAGLE", "EAGLE3"),
    **{f"linear_attn_{part}backend": ("triton", "auto") for part in ("", "decode_", "prefill_", "verify_")},
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refuse(refused: Mapping[str, Any]) -> None:
    if names := [name for name, applies in refused.items() if applies]:
        raise ValueError(f"STEPQuant cannot serve {', or '.join(names)}. Change that, or unset {VARIABLE}.")


def refuse_arguments(arguments: Any) -> None:
    """Runs in the launching process, before any worker starts."""
    refused = {_flag(name): getattr(arguments, name) for name in _SWITCHES}
    for name, allowed in _ALLOWED.items():
        refused[f"{_flag(name)} {getattr(arguments, name)}"] = getattr(arguments, name) not in (None, *allowed)
    _refuse(refused)


def check_plan(arguments: Any) -> None:
    """Also in the launching process, where an error is one line and not a worker's traceback."""
    text = (model_config := model_config_of(arguments)).hf_text_config
    layers = getattr(text, "linear_layer_ids", None) or getattr(text, "mamba_layer_ids", ())
    load_plan(option(), served_shape(text, layers), model_config.model_path, text, arguments.revision)


def load(model_config: Any) -> QuantPlan:
    """Runs in a worker, where the settings that SGLang works out for itself are known too."""
    recurrent, device, processes = mambaish_config(model_config), get_device().device, linear_attn_tp_size()
    text = model_config.hf_text_config
    shape = served_shape(text, () if recurrent is None else recurrent.mamba2_cache_params.layers)
    _refuse(
        {
            # The tests' platform has CPU tensors, but takes SGLang's GPU code.
            f"the {'ROCm' if is_hip() else device} platform": device not in ("cuda", "cpu") or is_hip() or is_cpu(),
            "trees of drafts (--speculative-eagle-topk or --speculative-ngram-max-bfs-breadth above 1)": (
                get_spec().speculative_algorithm is not None and (get_spec().speculative_eagle_topk or 1) > 1
            ),
            "--cuda-graph-backend-prefill full": get_exec().graph.cuda_graph_config.prefill.backend == "full",
            f"--tp-size {processes} for {shape.geometry.key_heads} key heads": not shape.can_share(processes),
        }
    )
    return load_plan(option(), shape, model_config.model_path, text, get_model().revision)
