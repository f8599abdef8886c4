"""The SGLang plugin: all that touches SGLang's internals. Internal to hf_stepquant.

SGLang imports this module in every process, asked for or not, so it imports nothing more until the variable is set.
"""

import functools
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

NAME, VARIABLE = "stepquant", "HF_STEPQUANT"
VERSIONS = ("1.0.1",)  # The hooks name private code, so these are only versions that the tests have run on.


def option() -> str | bool | None:
    """A plan's folder or Hub id, True for the model's own plan, or None for the stock state."""
    value = os.environ.get(VARIABLE, "")
    return {"": None, "0": None, "false": None, "1": True, "true": True}.get(value.lower(), value)


def check_version() -> None:
    if (version := importlib.metadata.version("sglang")) not in VERSIONS:
        raise ValueError(
            f"STEPQuant supports SGLang {', '.join(VERSIONS)}, and this is {version}. Install that, or upgrade "
            "hf_stepquant."
        )


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name` call `around(stock, ...)`. SGLang's own registry would only log a hook that has no target."""
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *arguments, **keywords: around(stock, *arguments, **keywords)))


def _check_arguments(stock: Callable[..., Any], arguments: Any) -> Any:
    from .startup import check_plan, refuse_arguments

    refuse_arguments(arguments)
    check_plan(arguments)
    return stock(arguments)


def _start_runner(stock: Callable[..., Any], runner: Any, *arguments: Any, **keywords: Any) -> None:
    from .worker import prepare

    prepare()
    stock(runner, *arguments, **keywords)


def register() -> None:
    """The entry point in the group `sglang.srt.plugins`."""
    if option() is None:
        return
    try:
        check_version()
        from sglang.srt.model_executor.model_runner import ModelRunner
        from sglang.srt.server_args import ServerArgs

        wrap(ServerArgs, "check_server_args", _check_arguments)
        wrap(ModelRunner, "__init__", _start_runner)
    except Exception as error:  # SGLang would log any other kind of exception, and go on with a dense state.
        raise SystemExit(f"{VARIABLE} is set, but SGLang cannot have a packed state. {error}") from error
