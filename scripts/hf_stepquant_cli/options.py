"""Options that several commands take, and refusing those that would have no effect beside the others."""

import enum
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from .reporting import one_line_errors

Json = Annotated[bool, Option("--json", help="Print the report as JSON, alone on standard output.")]
Model = Annotated[str, Argument(help="A model's folder or Hub id.", show_default=False)]
Plan = Annotated[str | None, Option(help="A plan's file, folder or Hub id. By default, the model's own.")]
Plots = Annotated[Path | None, Option(file_okay=False, help="Draw plots into this folder.")]
Chat = Annotated[bool, Option("--chat", help="Put each prompt through the model's chat template.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest output.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]
Method = Literal["readout", "paper"]

_MODEL, _DATA = "Loading the model", "Data"
Device = Annotated[
    str | None,
    Option(help="cpu, cuda, cuda:1, or auto to spread it. By default, CUDA if there is one.", rich_help_panel=_MODEL),
]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    Option(metavar="DTYPE", help="float32, bfloat16 or float16. auto is the saved one.", rich_help_panel=_MODEL),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.", rich_help_panel=_MODEL)]
Tokenizer = Annotated[str | None, Option(help="A folder or Hub id. By default, the model's.", rich_help_panel=_MODEL)]
TrustTokenizerCode = Annotated[
    bool,
    Option("--trust-tokenizer-code", help="Run the tokenizer's own code, as Kimi's needs.", rich_help_panel=_MODEL),
]
Attention = Annotated[
    str | None, Option(help="Quantise attention too: hqq, quanto, fp8, or JSON with a backend and its options.")
]
AttentionBits = Annotated[
    int | None, Option(min=1, max=8, help="The bits of quantised attention, by default with hqq.")
]
Column = Annotated[str | None, Option(help="The column of --data that holds the text.", rich_help_panel=_DATA)]
Data = Annotated[
    str | None,
    Option(
        help="A text, JSONL, CSV or Parquet file, or a dataset as NAME, NAME:CONFIG or NAME:CONFIG:SPLIT. By default, "
        "WikiText-2.",
        rich_help_panel=_DATA,
    ),
]
NumSamples = Annotated[int, Option(min=1, help="How many segments of the text to use.", rich_help_panel=_DATA)]
SeqLen = Annotated[int, Option(min=2, help="Tokens in a segment.", rich_help_panel=_DATA)]


class Engine(str, enum.Enum):
    vllm = "vllm"
    sglang = "sglang"


class Server(str, enum.Enum):
    vllm = "vllm"
    sglang = "sglang"
    transformers = "transformers"


_ENGINE = "The engine"
ForEngine = Annotated[Engine | None, Option(help="Make plans that waste nothing in this.", rich_help_panel=_ENGINE)]
Drafts = Annotated[int, Option(min=0, max=1024, help="Its speculative tokens.", rich_help_panel=_ENGINE)]
KvCacheDtype = Annotated[
    Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"], Option(help="Its attention cache.", rich_help_panel=_ENGINE)
]
ServeOn = Annotated[Literal["cuda", "cpu"], Option(help="What it will run on.", rich_help_panel=_ENGINE)]


class Given:
    """The options that a command line names.

    Attributes:
        named: Their values, by the names of their parameters.
    """

    def __init__(self, context: Context) -> None:
        self._options = {option.name: option for option in context.command.params}
        sources: dict[str, Any] = {name: context.get_parameter_source(name) for name in context.params}
        self.named = {name: context.params[name] for name, source in sources.items() if source.name == "COMMANDLINE"}

    def changed(self, names: str) -> list[str]:
        """The flags, among those of these parameters, that ask for something other than the default."""
        options = (self._options[name] for name in names.split() if name in self.named)
        return [
            (x.secondary_opts if self.named[str(x.name)] is False else x.opts)[0]
            for x in options
            if self.named[str(x.name)] != x.default
        ]

    def refuse(self, names: str, is_idle: Any, when: str) -> None:
        if is_idle and (flags := self.changed(names)):
            with one_line_errors():
                raise ValueError(f"{flags[0]} has no effect {when}. Leave it out.")
