"""Rounding a head into its page, by either method."""

from .fit_paper import fit_paper
from .fit_readout import fit_readout
from .head import Head, groups_of, scales_of
from .job import FP16, Sizes
from .memory import write
from .planes import move_padded, planes_of
from .rebuild import open_head, rebuild_tile
from .simd import compiled, merged
from .work import Work, row


@compiled
def _close_head(sizes: Sizes, head: Head, work: Work) -> None:
    move_padded(sizes, head, planes_of(sizes, head, work), True)
    if groups_of(head):
        write(work.column_scale, scales_of(head), FP16, sizes.value_dim)
    for group in range(0 if sizes.fp32_scales else groups_of(head)):
        address = scales_of(head) + 2 * (sizes.value_dim + group * sizes.key_dim)
        write(row(work.row_scale, group), address, FP16, sizes.key_dim)


@merged
def fit(sizes: Sizes, head: Head, work: Work, updates: int) -> None:
    """Round the head's own codes after `work.decay` and that many updates, or if there are none, `work.tile`."""
    if updates:
        open_head(sizes, head, work)
    if sizes.readout:
        fit_readout(sizes, head, work, updates)
    else:
        if updates:
            rebuild_tile(sizes, head, work, updates)
        fit_paper(sizes, head, work)
    _close_head(sizes, head, work)
