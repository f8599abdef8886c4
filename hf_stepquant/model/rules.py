"""One adapter for each update rule. Nothing else knows the arguments of transformers' recurrences."""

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
    """

    token: Token
    state: Any
    unit_keys: bool
    is_cached: bool
    is_flattened: bool
    run_stock: Callable[[Token, Tensor | None], tuple[Tensor, Tensor]]


# Takes a call in transformers' place, and returns the output and the state for the layer to store.
Handler = Callable[[Call], tuple[Tensor, Any]]


def modeling(family: str) -> Any:
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    """The adapter for Gated DeltaNet and Kimi Delta Attention, whose functions take the same arguments.

    Attributes:
        functions: The module-level functions through which a family's layers reach their state: for one token, and for
            many.
        sizes: The config attributes that hold the value heads, key heads, key dim and value dim.
    """

    gate: str
    functions: tuple[str, str]
    sizes: tuple[str, str, str, str]

    def geometry(self, text_config: Any) -> Geometry:
        return Geometry(self.gate, *(getattr(text_config, name) for name in self.sizes))

    def state_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kwargs.get("initial_state")

    def serve(
        self,
        handle: Handler,
        stock: Callable[..., Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        **options: Any,
    ) -> Any:
        """Let `handle` take a call of `stock`, and return what `stock` would."""

        def run_stock(token: Token, state: Tensor | None) -> tuple[Tensor, Tensor]:
            settings = {**options, "initial_state": state, "output_final_state": True}
            return stock(token.query, token.key, token.value, g=token.log_decay, beta=token.beta, **settings)

        flags = bool(options.get("use_qk_l2norm_in_kernel")), bool(options.get("output_final_state"))
        token, is_flattened = Token(query, key, value, g, beta), options.get("cu_seqlens") is not None
        return handle(Call(token, options.get("initial_state"), *flags, is_flattened, run_stock))

    def stock_step(self, function: Callable[..., Any], state: Tensor, token: Token) -> Tensor:
        """Take a dense state through one `[B, ...]` token in place, as transformers' cache does."""
        query, key, value, g, beta = (x[:, None] for x in token)
        query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        output, updated = function(query, key, value, g=g, beta=beta, initial_state=state, **options)
        state.copy_(updated)
        return output[:, 0]


GDN = DeltaRule(
    "gdn",
    ("torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"),
    ("linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim"),
)
KDA = DeltaRule(
    "kda",
    ("recurrent_kimi_delta_attention", "chunk_kimi_delta_attention"),
    ("linear_num_heads", "linear_num_heads", "linear_head_dim", "linear_head_dim"),
)
