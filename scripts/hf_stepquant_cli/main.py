"""The commands and their options."""

from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON, alone on standard output.")]


@app.callback()
def main() -> None:
    """Bit-packed recurrent state for delta-rule language models."""


@app.command()
def demo(as_json: Json = False) -> None:
    """Calibrate, save, reload and generate with two small bundled models."""
    from .demo import run

    run(as_json)
