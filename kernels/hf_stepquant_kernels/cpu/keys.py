"""`basis.change_keys` as one kernel. As torch operators, it takes nearly twice as long."""

from .job import FP32, Job
from .memory import load_as, store_as
from .simd import LANES, compiled, inlined, prefetch, splat
from .token import load_key
from .work import WORK_FLOATS, Work, row, work_at

# Three vectors' sums take 12 of AVX2's 16 registers.
_AT_ONCE = 3


@inlined
def _multiply(job: Job, work: Work, head: int, matrix: int, first: int, end: int, ahead: int) -> None:
    """Multiply vectors `first` to `end` by a matrix, while fetching the one at `ahead`. Vector n is token n % T's
    query, key that reads or key that writes, and its product goes to `[n, head]`."""
    key_dim, tokens, operands = job.sizes.key_dim, job.batch.tokens, job.operands
    for place in range(_AT_ONCE):
        number = min(first + place, end - 1)
        load_key(job, row(work.tile, place), operands.query if number < tokens else operands.key, number % tokens, head)
    for column in range(0, key_dim, LANES):
        count = key_dim - column if key_dim % LANES else LANES
        a, b, c = splat(0), splat(0), splat(0)
        for i in range(key_dim):
            values = load_as(matrix + 4 * (i * key_dim + column), FP32, count)
            a += work.tile[i] * values
            b += row(work.tile, 1)[i] * values
            c += row(work.tile, 2)[i] * values
            prefetch(ahead + 4 * (column * key_dim + i * LANES))
            prefetch(ahead + 4 * (column * key_dim + i * LANES) + 64)
        for place in range(min(_AT_ONCE, end - first)):
            target = job.task.state + 4 * (((first + place) * job.batch.size + head) * key_dim + column)
            store_as(target, FP32, count, a if place == 0 else b if place == 1 else c)


@compiled
def change_shares(first_thread: int, end_thread: int, job: Job) -> None:
    """The job's batch is of key heads, its pages are the basis, and its state is the `[3, T, Hk, K]` result."""
    work, heads, tokens = work_at(job.task.memory + 4 * first_thread * WORK_FLOATS), job.batch.size, job.batch.tokens
    nbytes = 4 * job.sizes.key_dim**2
    for writes in range(2):
        first, end = (2 * tokens, 3 * tokens) if writes else (0, 2 * tokens)
        for head in range(heads * first_thread // job.task.threads, heads * end_thread // job.task.threads):
            matrix = job.pages.address + (1 - writes) * job.pages.stride + head * nbytes
            for start in range(first, end, _AT_ONCE):
                _multiply(job, work, head, matrix, start, end, matrix + nbytes * (start + _AT_ONCE >= end))
