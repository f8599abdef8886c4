"""What every command's output has in common."""

import contextlib
import json
import logging
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table

Report = dict[str, Any]
_TRACEBACK = "HF_STEPQUANT_TRACEBACK"
_LONGEST_MESSAGE = 700


def plain_console(stderr: bool = False) -> Console:
    """Names and texts of users are printed as they are, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(value: Any) -> Any:
    """A text or a report with its control characters spelt out, since a terminal would obey them."""
    if isinstance(value, dict):
        return {printable(name): printable(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(printable, value))
    if not isinstance(value, str):
        return value
    return "".join(ascii(x)[1:-1] if unicodedata.category(x) in ("Cc", "Cs") and x not in "\n\t" else x for x in value)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    logging.getLogger("hf_stepquant").addFilter(_make_printable)
    try:
        yield
    except typer.Exit:
        raise
    except Exception as error:  # A mistake can surface in any library, as an exception of that library's own.
        if os.environ.get(_TRACEBACK):
            raise
        message = " ".join(str(error).split())
        if len(message) > _LONGEST_MESSAGE:
            message = message[:_LONGEST_MESSAGE] + " …"
        if not isinstance(error, ValueError | OSError | ImportError):
            message = f"{type(error).__name__}: {message} ({_TRACEBACK}=1 shows where.)"
        print(f"Error: {printable(message)}", file=sys.stderr)
        raise typer.Exit(1) from error


def run_command(work: Callable[[], Report], show: Callable[[Console, Report], None], as_json: bool) -> Report:
    """Print the report of `work` on standard output, and all else on standard error."""
    with one_line_errors(), contextlib.redirect_stdout(sys.stderr):
        report = work()
    if as_json:  # JSON has no NaN, which is what a broken state scores.
        print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))
    else:
        show(plain_console(), printable(report))
    return report


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], caption: str | None = None) -> Table:
    result = Table(title=title, caption=caption, box=None, header_style="bold underline", min_width=len(title))
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def size(nbytes: int) -> str:
    unit = min((max(nbytes, 1).bit_length() - 1) // 10, 4)
    return f"{nbytes / 1024**unit:,.{1 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"
