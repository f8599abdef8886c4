"""Teaching `generate` the name "stepquant"."""

from collections.abc import Callable
from typing import Any

from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.generation import configuration_utils

from .binding import get_plan
from .cache import StepQuantRecurrentCache
from .patching import wrap

NAME = "stepquant"
_OPTIONS = ("plan", "backend", "max_cache_len", "offloading", "side_stream")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")


def install() -> None:
    module: Any = configuration_utils
    if NAME not in module.ALL_CACHE_IMPLEMENTATIONS:
        module.ALL_CACHE_IMPLEMENTATIONS += (NAME,)
    wrap(GenerationMixin, "_prepare_cache_for_generation", _prepare_cache)
    wrap(GenerationConfig, "get_generation_mode", _check_mode)


def _check_mode(stock: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    mode = stock(generation_config, *args, **kwargs)
    if generation_config.cache_implementation == NAME and mode.value not in _MODES:
        raise ValueError(
            f"The stepquant cache cannot serve {mode.value.replace('_', ' ')}, which runs code from the Hub. Use "
            "greedy search, sampling or beam search, or another cache."
        )
    return mode


def _prepare_cache(
    stock: Callable[..., Any],
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    named = generation_config.cache_implementation == NAME
    if named or any(isinstance(value, StepQuantRecurrentCache) for value in model_kwargs.values()):
        _check_settings(generation_config)
    if not named:
        return stock(model, generation_config, model_kwargs, *args, **kwargs)

    options = dict(generation_config.cache_config or {})
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise ValueError(f"The stepquant cache has no option {unknown[0]!r}. cache_config takes {_OPTIONS}.")
    if options.get("plan") is None:
        options["plan"] = get_plan(model)
    cache = StepQuantRecurrentCache(model.config, **options)
    # The stock method builds a DynamicCache for a name that it doesn't know, under a key that depends on the version.
    result = stock(model, generation_config, model_kwargs, *args, **kwargs)
    (key,) = (key for key, value in model_kwargs.items() if isinstance(value, DynamicCache))
    model_kwargs[key] = cache
    return result


def _check_settings(generation_config: Any) -> None:
    if generation_config.use_cache is False:
        raise ValueError("The stepquant cache cannot serve use_cache=False, which keeps no state. Pass use_cache=True.")
    if generation_config.guidance_scale not in (None, 1):
        raise ValueError(
            "The stepquant cache cannot serve guidance_scale: classifier-free guidance keeps a second, FP32 state of "
            "its own. Leave out guidance_scale, or use another cache."
        )
