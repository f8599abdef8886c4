"""All that we wrap, override or set in transformers, by the feature that needs it.

They are checked on import. Any later transformers is accepted, so a change in one costs only its own feature, which
then raises an error when it is used. The functions of each family's layers are listed by its `Rule`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import transformers
from packaging.version import Version

from .patching import Patch, apply, members

_CACHES, _MIXIN, _MODEL = "transformers.cache_utils", "transformers:GenerationMixin", "transformers:PreTrainedModel"
_VERSION = Version(transformers.__version__)

CACHING, GENERATING, ASSISTING = "a packed cache", "generating with a packed cache", "assisted decoding"
QUANTISING, BATCHING, STORING = "quantised attention", "refusing generate_batch", "a prefix store"
SAVING, PUSHING, LOADING = "saving a plan with its model", "pushing a plan with its model", "loading a model's plan"
HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")

TABLE = {
    CACHING: [
        *members(
            f"{_CACHES}:Cache",
            *["get_recurrent_states_to_keep"] * (Version("5.25") <= _VERSION),
            update="self key_states value_states layer_idx ...",
            has_previous_state="self layer_idx ...",
            update_conv_state="self ...",
            update_recurrent_state="self ...",
            activate_past_recording="self ...",
            crop="self tokens_to_remove",
            reorder_cache="self beam_idx",
            batch_select_indices="self indices",
            batch_repeat_interleave="self repeats",
            reset="self",
        ),
        *members(
            f"{_CACHES}:LinearAttentionLayer",
            "record_past",
            "is_compileable",
            "has_previous_state",
            update_conv_state="self ...",
            update_recurrent_state="self recurrent_states state_idx",
            activate_past_recording="self ...",
            crop="self tokens_to_remove",
            reorder_cache="self beam_idx",
            **dict.fromkeys(("offload", "prefetch", "reset", "get_max_length"), "self"),
        ),
        *members(f"{_CACHES}:CacheLayerMixin", get_seq_length="self", get_mask_sizes="self query_length"),
    ],
    QUANTISING: [*members(f"{_CACHES}:HQQQuantizedLayer", _quantize="self tensor axis", _dequantize="self qtensor")],
    GENERATING: [
        Patch(f"{_MIXIN}.generate", "self ..."),
        Patch(f"{_MIXIN}.generate", "self inputs generation_config ..."),
        Patch(f"{_MIXIN}._prepare_cache_for_generation", "self generation_config model_kwargs ..."),
        Patch(f"{_MIXIN}._sample", "self input_ids ... stopping_criteria generation_config"),
        Patch("transformers:GenerationConfig.get_generation_mode", "self ..."),
        Patch("transformers.generation.configuration_utils:ALL_CACHE_IMPLEMENTATIONS"),
    ],
    ASSISTING: [Patch(f"{_MIXIN}._assisted_decoding", "self input_ids ...")],
    STORING: [Patch(f"{_MIXIN}._prefill", "self input_ids generation_config model_kwargs")],
    BATCHING: [Patch(f"{_MIXIN}.init_continuous_batching", "self ...")],
    SAVING: [
        Patch(f"{_MODEL}.save_pretrained", "self ..."),
        Patch(f"{_MODEL}.save_pretrained", "self save_directory ... is_main_process push_to_hub"),
        Patch(f"{_MODEL}.should_save_on_this_rank", "self is_main_process"),
        Patch("transformers:GenerationConfig.save_pretrained", "self ..."),
    ],
    PUSHING: [*members(_MODEL, _get_files_timestamps="self ...", _upload_modified_files="self working_dir ...")],
    # Without this, `get_plan` loads the plan when it is first needed, and raises if that is not the one named.
    LOADING: [
        Patch(f"{_MIXIN}.adjust_generation_fn", f"self ... pretrained_model_name_or_path {' '.join(HUB_OPTIONS)}")
    ],
}


def problem_with(feature: str, patches: Iterable[Patch]) -> str | None:
    if not (misfits := dict.fromkeys(misfit for patch in patches if (misfit := patch.misfit()))):
        return None
    return (
        f"transformers {transformers.__version__} {', and '.join(misfits)}, so hf_stepquant cannot serve {feature}. "
        "Upgrade hf_stepquant, or install an earlier transformers."
    )


PROBLEMS = {feature: problem for feature, patches in TABLE.items() if (problem := problem_with(feature, patches))}


def require(feature: str) -> None:
    if feature in PROBLEMS:
        raise ImportError(PROBLEMS[feature])


def install(arounds: dict[str, Callable[..., Any]]) -> None:
    """Wrap the targets whose names end so. A target's first entry says what its wrapper needs to run at all."""
    for name, around in arounds.items():
        patch = next(patch for patches in TABLE.values() for patch in patches if patch.target.endswith(name))
        if patch.misfit() is None:
            apply(patch._replace(around=around))
