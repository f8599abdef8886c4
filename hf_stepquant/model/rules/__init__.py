"""One adapter for each update rule. Nothing else knows the arguments of transformers' recurrences."""

import abc
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from hf_stepquant_kernels import Geometry, Token


class Call(NamedTuple):
    """A layer's call to its recurrence. Tokens are `[B, T, ...]`, outputs `[B, T, Hv, V]` and states `[B, Hv, K, V]`.

    Attributes:
        state: What the cache gave the layer: a tensor, a packed state, or None for a first prompt.
        unit_keys: Whether the recurrence brings queries and keys to unit length.
        is_cached: Whether the layer will store the last state.
        is_flattened: Whether several requests lie end to end in one row of the batch.
        run_stock: transformers' own function, from a token and a dense state or None, to an output and the last state.
        size_of: From an output, the `[B, T, Hv, 1]` size that an error in it is relative to, since a norm follows.
    """

    token: Token
    state: Any
    unit_keys: bool
    is_cached: bool
    is_flattened: bool
    run_stock: Callable[[Token, Tensor | None], tuple[Tensor, Tensor]]
    size_of: Callable[[Tensor], Tensor]


# Takes a call in transformers' place, and returns the output and the state for the layer to store.
Handler = Callable[[Call], tuple[Tensor, Any]]


def modeling(family: str) -> Any:
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def reoriented(state: Tensor, geometry: Geometry) -> Tensor:
    """From transformers' order of axes to ours, or back. It holds a Mamba2 state as `[B, Hv, V, K]`."""
    return state.mT if geometry.traits.transposed else state


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """An adapter.

    Attributes:
        name: The rule's, as in a geometry.
        functions: The module-level functions through which a family's layers reach their state: for one token, and for
            many.
        sizes: The config attributes that hold the value heads, key heads, key dim and value dim.
    """

    name: str
    functions: tuple[str, str]
    sizes: tuple[str, str, str, str]

    def geometry(self, text_config: Any) -> Geometry:
        return Geometry(self.name, *(getattr(text_config, name) for name in self.sizes))

    @abc.abstractmethod
    def state_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The argument of a call that may be a packed state."""

    @abc.abstractmethod
    def serve(self, handle: Handler, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Let `handle` take a call of `stock`, and return what `stock` would."""

    @abc.abstractmethod
    def stock_step(self, function: Callable[..., Any], state: Tensor, token: Token) -> Tensor:
        """Take a dense state through one `[B, ...]` token in place, with the first of `functions` and unit keys."""
