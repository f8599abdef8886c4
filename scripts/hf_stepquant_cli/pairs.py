"""Refusing options that would have no effect beside the others."""

from typing import Any

import typer

from .reporting import one_line_errors


class Given:
    """The options that a command line names.

    Attributes:
        named: Their values, by the names of their parameters.
    """

    def __init__(self, context: typer.Context) -> None:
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
