"""Making a model's plan travel with it through `save_pretrained` and `from_pretrained`."""

import copy
import inspect
import logging
import os
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from ..tensor_file import FOLDER
from .binding import attach, get_plan, load_marked_plan, marked_digest, note_missing_plan, refresh_marker
from .generation import NAME
from .patching import wrap

logger = logging.getLogger("hf_stepquant")

_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")


def install() -> None:
    wrap(PreTrainedModel, "save_pretrained", _save_model)
    wrap(PreTrainedModel, "_get_files_timestamps", _timestamps_without_plan)
    wrap(GenerationConfig, "save_pretrained", _save_generation_config)
    wrap(GenerationMixin, "adjust_generation_fn", _load_plan)


def _arguments(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return inspect.signature(stock).bind(*args, **kwargs).arguments


def _save_model(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        plan = get_plan(model)
    except (FileNotFoundError, ValueError) as error:  # No reason to refuse to save the weights.
        logger.warning("Saving the model without its plan. %s", error)
        return stock(model, *args, **kwargs)
    refresh_marker(model)
    if plan is not None:
        arguments = _arguments(stock, model, *args, **kwargs)
        # The plan goes first, so that a config never names one that could not be written.
        if model.should_save_on_this_rank(arguments.get("is_main_process", True)):
            plan.save_pretrained(arguments["save_directory"])
    return stock(model, *args, **kwargs)


def _timestamps_without_plan(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> dict[str, float]:
    """`push_to_hub=True` uploads what is missing from these timestamps, or newer. The plan is already written."""
    timestamps = stock(model, *args, **kwargs)
    if marked_digest(model.config) is not None:
        timestamps.pop(FOLDER, None)
    return timestamps


def _save_generation_config(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """Without this package, transformers refuses to load a generation config that names our cache."""
    if config.cache_implementation == NAME:
        config = copy.copy(config)
        config.cache_implementation = config.cache_config = None
    return stock(config, *args, **kwargs)


def _load_plan(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """`from_pretrained` calls the stock method with the source of the weights, and all that it takes to reach it."""
    result = stock(model, *args, **kwargs)
    if (digest := marked_digest(model.config)) is None:
        return result
    arguments = _arguments(stock, model, *args, **kwargs)
    source: str | os.PathLike[str] | None = arguments["pretrained_model_name_or_path"]
    if source is None:
        return result
    try:
        plan = load_marked_plan(source, **{name: arguments[name] for name in _HUB_OPTIONS})
    except FileNotFoundError as error:
        logger.warning("%s", error)
        note_missing_plan(model, str(error))
        return result
    attach(model, plan)
    if plan.digest != digest:
        logger.warning("The plan file in '%s' has been replaced since the model was saved. Using the new one.", source)
    return result
