"""The shape of one layer's state."""

from dataclasses import dataclass

GATES = ("gdn", "kda", "mamba2")
MAX_HEAD_DIM = 256


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Geometry:
    """`gate` names the update rule: "gdn" for Gated DeltaNet, "kda" for Kimi Delta Attention, or "mamba2". In Mamba2 a
    key head is a group, the key dim is the state size, and the value dim is the head's width.

    Code should ask what the rule does, and not compare its name.
    """

    gate: str
    value_heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def __post_init__(self) -> None:
        sizes = (self.value_heads, self.key_heads, self.key_dim, self.value_dim)
        if self.gate not in GATES or any(type(size) is not int or size < 1 for size in sizes):
            raise ValueError(f"a geometry needs a gate from {GATES} and positive whole sizes, not {self!r}")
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
    def erases(self) -> bool:
        """Whether an update takes away what the state held for its key. Otherwise it is just β times the value."""
        return self.gate != "mamba2"

    @property
    def query_scale(self) -> float:
        return self.key_dim**-0.5 if self.erases else 1.0

    @property
    def values(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def bit_nbytes(self) -> int:
        """The bytes that each bit of a row's width costs."""
        return round_up(self.value_dim, 8) // 8
