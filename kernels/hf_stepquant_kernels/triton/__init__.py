"""The GPU backend: Triton kernels with one program for each head of each request. Nothing here waits for the device,
but for the check of each kernel on its first use."""

from torch import Tensor

from ..calls import Pool, Token, named
from ..gates import Gates
from ..geometry import round_up
from .backlog import Backlog, Reading, Variant, commit_records, has_few_heads, reading_of
from .checking import require_commit, require_dense, require_draft, require_step
from .dense import through_dense
from .reading.inputs import inputs_of
from .requests import copy_pages, format_for, pages_of
from .runtime.host import obstacle

__all__ = ["commit", "decode", "obstacle", "pack", "prefill", "prepare", "unpack", "verify"]


def prepare(
    pool: Pool, token: Token, unit_keys: bool, output: Tensor, gates: Gates | None = None, drafted: int = 0
) -> Reading:
    """Build the arguments of `Backlog.step`, or of `draft` if `drafted`, the number of drafts, is given."""
    inputs, call = inputs_of(pool, token, output, unit_keys, gates)
    variant = named(Variant, (format_for(pool), call, has_few_heads(pool)))
    if drafted:
        require_draft(pool.layout, variant, drafted)
    else:
        require_step(pool.layout, variant)
    return reading_of(pool, inputs, variant)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def pack(pool: Pool, state: Tensor) -> None:
    require_dense(pool.layout, constants := format_for(pool, packing=True), True)
    through_dense(pool, _aligned(state), constants, True)


def unpack(pool: Pool, state: Tensor) -> None:
    require_dense(pool.layout, constants := format_for(pool), False)
    through_dense(pool, state, constants, False)


def _clear_fresh(pool: Pool) -> None:
    if pool.requests.fresh is not None:
        copy_pages(pool, pages_of(pool))


def _take_turns(reading: Reading, turns: int, records: Tensor | None = None) -> None:
    backlog = Backlog(reading.constants, reading.requests, reading.pages.pointer.device)
    for turn in range(turns):
        absorbs = records is None or turn + 1 < turns  # No draft follows the last, so its update can stay out.
        backlog.step(reading, turn, records, absorbs)
        if absorbs:
            backlog.flush()


def decode(pool: Pool, token: Token, unit_keys: bool, output: Tensor) -> None:
    reading = prepare(pool, token, unit_keys, output)
    _clear_fresh(pool)
    _take_turns(reading, pool.longest(output.shape[0]))


def verify(pool: Pool, token: Token, unit_keys: bool, output: Tensor, records: Tensor) -> None:
    reading, turns = prepare(pool, token, unit_keys, output), pool.longest(output.shape[0])
    if turns > 1 or pool.requests.fresh is not None:
        copies = pool.pages.new_empty(pool.size, round_up(pool.layout.spec.page_nbytes, 16))
        reading = reading._replace(pages=reading.pages._replace(pointer=copies, stride=copies.stride(0), copied=1))
        copy_pages(pool, reading.pages)
    _take_turns(reading, turns, records)


def commit(pool: Pool, records: Tensor, accepted: Tensor | None) -> None:
    require_commit(pool.layout, constants := format_for(pool))
    _clear_fresh(pool)
    commit_records(pool, _aligned(records), accepted, constants)


def prefill(pool: Pool, token: Token, unit_keys: bool, output: Tensor) -> None:
    raise NotImplementedError("The Triton backend runs no prompts. Use a chunk kernel between unpack and pack_into.")
