"""The shape of one layer's state."""

from dataclasses import dataclass

MAX_HEAD_DIM = 256


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Geometry:
    """`gate` names the update rule: "gdn" for Gated DeltaNet, or "kda" for Kimi Delta Attention.

    Code should ask what the rule does, and not compare its name.
    """

    gate: str
    value_heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def __post_init__(self) -> None:
        sizes = (self.value_heads, self.key_heads, self.key_dim, self.value_dim)
        if self.gate not in ("gdn", "kda") or any(type(size) is not int or size < 1 for size in sizes):
            raise ValueError(f"a geometry needs the gate 'gdn' or 'kda' and positive whole sizes, not {self!r}")
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads do not divide among {self.key_heads} key heads")
        if max(self.key_dim, self.value_dim) > MAX_HEAD_DIM:
            raise ValueError(f"the kernels take heads of up to {MAX_HEAD_DIM}×{MAX_HEAD_DIM}, not {self}")

    def __str__(self) -> str:
        heads = f"{self.value_heads} value heads ({self.key_heads} key heads)"
        return f"{self.gate.upper()}, {heads} of {self.key_dim}×{self.value_dim}"

    @property
    def row_gate(self) -> bool:
        """Whether each key row has a decay of its own. Otherwise a head has one, and can be held in another basis."""
        return self.gate == "kda"

    @property
    def values(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def bit_nbytes(self) -> int:
        """The bytes that each bit of a row's width costs."""
        return round_up(self.value_dim, 8) // 8
