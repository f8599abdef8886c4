"""The SGLang plugin: all that touches SGLang's internals. Internal to hf_stepquant.

SGLang imports this module in every process, asked for or not, so it imports nothing more until the variable is set.
"""

import importlib.metadata
import os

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


def register() -> None:
    """The entry point in the group `sglang.srt.plugins`."""
    if option() is None:
        return
    try:
        check_version()
        from .patches import for_every_process

        for_every_process()
    except Exception as error:  # SGLang would log any other kind of exception, and go on with a dense state.
        raise SystemExit(f"{VARIABLE} is set, but SGLang cannot have a packed state. {error}") from error
