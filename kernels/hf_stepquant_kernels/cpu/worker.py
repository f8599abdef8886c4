"""One thread's share of an operation: a run of heads, counted through the whole batch."""

from ..layout import Spec
from .advance import Operand, step
from .fit import fit_paper, fit_readout
from .head import WORK_FLOATS, carve, locate, rebuild, rotate, row
from .job import FLUSH, FP32, PACK, STEP, UNPACK, Job
from .memory import read, write
from .simd import compiled, floats_at, inlined


@inlined
def _operand(tensors: tuple[int, ...], position: int, request: int, index: int, value_heads: int) -> Operand:
    at = 5 * position
    head = index * tensors[at + 2] // value_heads
    return Operand(tensors[at] + request * tensors[at + 3] + head * tensors[at + 4], tensors[at + 1])


@compiled
def run_share(
    numbers: tuple[int, ...], fields: tuple[int, ...], tensors: tuple[int, ...], memory: int, thread: int, threads: int
) -> None:
    spec, job, work = Spec(*numbers), Job(*fields), carve(floats_at(memory + 4 * thread * WORK_FLOATS))
    heads, key_dim, value_dim = spec.value_heads, spec.key_dim, spec.value_dim
    for item in range(job.batch * heads * thread // threads, job.batch * heads * (thread + 1) // threads):
        request, index = divmod(item, heads)
        head = locate(spec, job.rows, job.levels, job.heads, job.pages + request * spec.page_nbytes, index)
        scratch, state = job.floats + 4 * item * (2 * key_dim + value_dim), job.floats + 4 * item * key_dim * value_dim

        if job.operations & STEP:
            operands = (
                _operand(tensors, 0, request, index, heads),
                _operand(tensors, 1, request, index, heads),
                _operand(tensors, 2, request, index, heads),
                _operand(tensors, 3, request, index, heads),
                _operand(tensors, 4, request, index, heads),
                _operand(tensors, 5, request, index, heads),
            )
            step(head, work, operands, scratch, index % (heads // spec.key_heads) == 0)

        flushing = job.operations & FLUSH != 0 and (head.slots == 0 or head.counter[0] > head.slots)
        updates = rebuild(head, work, scratch if flushing else 0) if flushing or job.operations == UNPACK else 0
        for i in range(key_dim if job.operations & (PACK | UNPACK) else 0):
            if job.operations == PACK:
                read(row(work.tile, i), state + 4 * i * value_dim, FP32, value_dim, True)
            rotate(head, row(work.tile, i))
            if job.operations == UNPACK:
                write(row(work.tile, i), state + 4 * i * value_dim, FP32, value_dim, True)
        if flushing or job.operations == PACK:
            if spec.readout:
                fit_readout(head, work, updates)
            else:
                fit_paper(head, work)
