"""Reading a user's data as rows: strings, or records with named columns."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

WIKITEXT = ("Salesforce/wikitext", "wikitext-2-raw-v1")
# A dataset on the Hub, as `name`, `name:config` or `name:config:split`.
DATASET_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?::([\w.-]*)(?::([\w.-]+))?)?", re.ASCII)
PIECE_CHARACTERS = 2**16

# Every cell stays a string, so that an answer such as 007 keeps its zeros.
_CSV = {"encoding": "utf-8-sig", "keep_default_na": False, "converters": dict.fromkeys(range(256), str)}
_JSON = ("json", {"encoding": "utf-8-sig"})
_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    ".json": _JSON,
    ".jsonl": _JSON,
    ".ndjson": _JSON,
    ".csv": ("csv", _CSV),
    ".tsv": ("csv", {**_CSV, "sep": "\t"}),
    ".parquet": ("parquet", {}),
}
_CSV_RULES = (
    "In a CSV file, the first line must name the columns, with no title above it. Separate them with commas, not "
    "semicolons or tabs, and quote any cell that holds a comma."
)


def _load_dataset(*args: Any, split: str = "train", **kwargs: Any) -> Any:
    import datasets

    return datasets.load_dataset(*args, split=split, **kwargs)


def open_rows(data: Any) -> tuple[Iterable[Any], str]:
    """The rows, and the name of their source."""
    if data is None:
        return _load_dataset(*WIKITEXT), "/".join(WIKITEXT)
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        if os.path.isfile(name):
            return _read_file(Path(name)), Path(name).name
        if os.path.isdir(name):
            return _load_dataset(name, streaming=True), Path(name).name
        if isinstance(data, os.PathLike) or re.fullmatch(r".{1,255}\.(txt|md|(nd)?jsonl?|[ct]sv|parquet)", name, re.I):
            raise FileNotFoundError(f"There is no data file '{name}'. Check its path.")
        if (match := DATASET_NAME.fullmatch(name)) is None:
            return [name], "strings"
        return _load_dataset(*filter(None, match.group(1, 2)), split=match[3] or "train", streaming=True), name
    if isinstance(data, Mapping):
        if "train" not in data:
            raise ValueError(f"The data has the parts {list(data)}, and none is 'train'. Pass one of them.")
        data = data["train"]
    if not isinstance(data, Iterable):
        raise TypeError(f"data must be token ids, strings, a dataset, its name or a file, not {type(data).__name__}.")
    return data, "a dataset" if hasattr(data, "features") else "strings"


def _read_file(path: Path) -> Iterator[Any]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    builder, options = _FORMATS.get(path.suffix.lower(), ("text", {}))
    try:
        if builder == "text":
            with path.open(encoding="utf-8-sig") as file:
                while piece := "".join(file.readlines(PIECE_CHARACTERS)):
                    if "\0" in piece:
                        raise UnicodeError("it holds zero bytes, as UTF-16 does")
                    yield piece
        elif path.stat().st_size:
            for row in _load_dataset(builder, data_files=glob.escape(str(path)), streaming=True, **options):
                if builder == "csv" and "__index_level_0__" in row:
                    raise ValueError("its rows have more cells than its first line")
                yield row
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        rules = _CSV_RULES if builder == "csv" else ""
        raise ValueError(f"{path} could not be read as {builder}: {str(error).strip()}. {rules}".strip()) from error


def find_column(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """The row's own spelling of the first of `names` that it has."""
    columns = {str(column).strip().lower(): column for column in row}
    return next((columns[name] for name in names if name in columns), None)


def unclear_column(row: Mapping[str, Any], name: str) -> ValueError:
    columns = [str(column)[:40] for column in row]
    return ValueError(
        f"It is not clear which of the columns {columns} holds the {name}. Name it '{name}'. {_CSV_RULES}"
    )


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n")
