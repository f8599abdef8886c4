"""The commands and their options."""

from typing import Annotated, Literal

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_GEOMETRIES = ["qwen3.8-27b", "kimi-linear-48b"]
_BATCHES = [1, 8, 32, 128, 512]
_MODEL_BATCHES = [1, 8, 32]

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON, alone on standard output.")]


@app.callback()
def main() -> None:
    """Bit-packed recurrent state for delta-rule language models."""


@app.command()
def demo(as_json: Json = False) -> None:
    """Calibrate, save, reload and generate with two small bundled models."""
    from .demo import run

    run(as_json)


@app.command()
def bench(
    geometry: Annotated[list[str], typer.Option(help="A model whose state update to time.")] = _GEOMETRIES,
    batch: Annotated[list[int], typer.Option(min=1, help="A batch size for the update.")] = _BATCHES,
    model_batch: Annotated[list[int], typer.Option(min=1, help="A batch size for the whole model.")] = _MODEL_BATCHES,
    update: Annotated[bool, typer.Option(help="Time the state update alone.")] = True,
    model: Annotated[bool, typer.Option(help="Time a whole model of random weights, which takes 3 GB.")] = True,
    device: Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="By default, CUDA if there is one.")] = None,
    bits: Annotated[float, typer.Option(min=3, max=10, help="The budget of the plans.")] = 6,
    state_mib: Annotated[int, typer.Option(min=1, help="State for each contender: more than any cache.")] = 128,
    rounds: Annotated[int, typer.Option(min=2, help="Timed rounds, after one to warm up.")] = 5,
    as_json: Json = False,
) -> None:
    """Time the packed state against FP32. Needs no weights. Options for sizes can be repeated."""
    from .bench import run

    try:
        run(geometry if update else [], batch, model_batch if model else [], device, bits, state_mib, rounds, as_json)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
