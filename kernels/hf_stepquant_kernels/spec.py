"""What a layer's kernels are built for: all of a page format but the widths of single rows."""

import dataclasses
import functools
import json
from itertools import accumulate
from typing import NamedTuple

from .geometry import Geometry, round_up
from .options import PageOptions

GROUP = 32


class WindowOffsets(NamedTuple):
    """Where the sections that follow the counts start in a page, and where the last one ends."""

    decay: int
    weight: int
    keys: int
    updates: int
    end: int


class RecordOffsets(NamedTuple):
    """Where the parts that follow the key start in one head's record of an update, and the record's size."""

    update: int
    decay: int
    weight: int
    end: int


@dataclasses.dataclass(frozen=True)
class Spec(PageOptions):
    """The facts that define the format, and the sizes that follow from them.

    Attributes:
        has_pivots, has_wide_rows, has_groups: Whether any row is in FP16, any has a code of more than a byte, and any
            head has a row scale for every 32 columns. A kernel leaves out the code for what is absent.
        text: The other fields as JSON, which is how they pass through an operator's schema.
    """

    geometry: Geometry
    has_pivots: bool
    has_wide_rows: bool
    has_groups: bool
    page_nbytes: int
    text: str = dataclasses.field(default="", init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = {name: value for name, value in dataclasses.asdict(self).items() if name != "text"}
        object.__setattr__(self, "text", json.dumps(fields))

    def __hash__(self) -> int:
        return hash(self.text)

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Spec":
        fields = json.loads(text)
        return Spec(**{**fields, "geometry": Geometry(**fields["geometry"])})

    @property
    def row_gate(self) -> bool:
        return self.geometry.row_gate

    @property
    def readout(self) -> bool:
        return self.method == "readout"

    @property
    def rotated(self) -> bool:
        return self.readout and self.geometry.value_dim % GROUP == 0

    @property
    def decays(self) -> int:
        """How many numbers a head's decay is."""
        return self.geometry.key_dim if self.row_gate else 1

    @property
    def fp32_scales(self) -> bool:
        """With a window, KDA would need an FP32 decay for each row. Its row scales are FP32 and decay in its place."""
        return self.row_gate and self.window > 1

    @property
    def carries_decay(self) -> bool:
        return not self.row_gate and self.window > 1

    @property
    def sharers(self) -> int:
        """How many value heads keep one pending key between them."""
        return 1 if self.row_gate else self.geometry.value_heads // self.geometry.key_heads

    @property
    def word_nbytes(self) -> int:
        """Planes are made of 4-byte words where the sizes keep every row at a multiple of 16 bytes, else of bytes."""
        return 4 if self.geometry.value_dim % 64 == 0 and self.geometry.key_dim % 8 == 0 else 1

    @functools.cached_property
    def window_offsets(self) -> WindowOffsets:
        return window_offsets(self.geometry, self)

    @functools.cached_property
    def record_offsets(self) -> RecordOffsets:
        key_nbytes, update_nbytes = (2, self.update_nbytes) if self.window > 1 else (4, 4)
        update = round_up(key_nbytes * self.geometry.key_dim, 16)
        decay = update + round_up(update_nbytes * self.geometry.value_dim, 16)
        return RecordOffsets(update, decay, decay + 4 * self.decays, round_up(decay + 4 * self.decays + 4, 16))


def window_offsets(geometry: Geometry, options: PageOptions) -> WindowOffsets:
    heads, pending, row_gate = geometry.value_heads, options.window - 1, geometry.row_gate
    sections = (
        4 * heads,
        4 * heads * (geometry.key_dim if row_gate else 1),
        4 * heads * pending,
        2 * pending * geometry.key_dim * (heads if row_gate else geometry.key_heads),
        options.update_nbytes * pending * heads * geometry.value_dim,
    )
    return WindowOffsets(*accumulate(round_up(size, 16) if pending else 0 for size in sections))
