"""The vLLM plugin: all that touches vLLM's internals. Internal to hf_stepquant.

vLLM imports this module in every process, asked for or not, so it imports nothing more until a config has the option.
Three hooks watch for that: as a config, a scheduler and a worker are made. `patches` lists everything else.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

OPTION, CALIBRATING = "stepquant", "stepquant_calibration"
VERSION = (0, 36)


def option_of(config: Any) -> Any:
    """What `additional_config` asks for, or `None` if it asks for the stock state."""
    extra = config.additional_config
    option = extra.get(OPTION) if isinstance(extra, dict) else None
    return None if option is False else option


def is_calibrating(config: Any) -> bool:
    return isinstance(config.additional_config, dict) and CALIBRATING in config.additional_config


def _is_supported() -> bool:
    return tuple(sys.modules["vllm"].__version_tuple__[:2]) == VERSION


def check_version() -> None:
    if not _is_supported():
        raise ValueError(
            "STEPQuant supports vLLM {}.{}, and this is {}. Install that release, or upgrade hf_stepquant.".format(
                *VERSION, sys.modules["vllm"].__version__
            )
        )


def _check(config: Any) -> None:
    if isinstance(option_of(config), os.PathLike):  # vLLM hashes the option as JSON.
        config.additional_config = {**config.additional_config, OPTION: os.fspath(option_of(config))}
    if option_of(config) is not None:
        check_version()
        from .startup import check_once

        check_once(config)
    elif is_calibrating(config) and config.model_config is not None:
        from .startup import check_calibration

        check_calibration(config)


def _prepare_worker(_: Any, vllm_config: Any, *__: Any, **___: Any) -> None:
    if option_of(vllm_config) is not None or is_calibrating(vllm_config) or f"{__name__}.worker" in sys.modules:
        from . import patches, worker

        patches.for_worker(vllm_config)
        worker.prepare(vllm_config)
    if is_calibrating(vllm_config):
        from .calibration.worker import prepare

        prepare(vllm_config)


def _prepare_scheduler(_: Any, vllm_config: Any, kv_cache_config: Any, *__: Any, **___: Any) -> None:
    if option_of(vllm_config) is not None:
        from . import patches, startup

        patches.for_scheduler(vllm_config)
        startup.announce(vllm_config, kv_cache_config)


def _run_before(owner: type, name: str, hook: Callable[..., None]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        hook(*arguments, **keywords)
        return stock(*arguments, **keywords)

    setattr(owner, name, wrapper)


@functools.cache
def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    from vllm.config import VllmConfig

    _run_before(VllmConfig, "__post_init__", _check)
    if _is_supported():
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.worker.worker_base import WorkerBase

        _run_before(Scheduler, "__init__", _prepare_scheduler)
        _run_before(WorkerBase, "__init__", _prepare_worker)
