"""The options of a page. Layouts, plans, their files and their digests all carry this one record whole."""

import dataclasses
from typing import Any

METHODS = ("readout", "paper")
MAX_WINDOW = 32
UPDATE_BITS = (8, 16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PageOptions:
    """A new option needs a default, which is what the files that lack it mean.

    Attributes:
        window: A state is rounded once in this many tokens.
        update_bits: Of each value of a pending update: 8 for int8, or 16 for FP16.
        keeps_length: Whether the readout method scales a rounded row to the true one's length. Otherwise it takes the
            nearest multiple, which is a little shorter, so that old contents fade at every flush.
    """

    method: str
    window: int = 1
    update_bits: int = 8
    keeps_length: bool = False

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {self.method!r}")
        if type(self.window) is not int or not 1 <= self.window <= MAX_WINDOW:
            raise ValueError(f"window must be a whole number from 1 to {MAX_WINDOW}, not {self.window!r}")
        if self.method == "paper" and self.window != 1:
            raise ValueError("the paper's method rounds after every token, so its window is 1")
        if type(self.update_bits) is not int or self.update_bits not in UPDATE_BITS:
            raise ValueError(f"a pending update has 8 or 16 bits, not {self.update_bits!r}")
        if type(self.keeps_length) is not bool or (self.keeps_length and self.method != "readout"):
            raise ValueError("keeps_length is true or false, and true only for the readout method")

    @property
    def options(self) -> dict[str, Any]:
        """As keywords, without what a subclass adds."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(PageOptions)}

    @property
    def update_nbytes(self) -> int:
        return self.update_bits // 8
