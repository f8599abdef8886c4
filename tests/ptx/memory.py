"""Global and shared memory, with the checks of bounds, alignment and races."""

import collections
import ctypes
import gc
import itertools
import weakref

import numba
import numpy as np
import torch

_ACCESSES, _SCOPES = ("read", "write"), ("between programs", "between warps", "within a warp")
_READ, _WRITE = range(2)
_MOST_BARRIERS = 2**18
# Storages that kernels have reached through addresses held in memory, and not through their arguments.
_reached = weakref.WeakSet()


class Fault(Exception):
    pass


class _Region:
    """Bytes, and for each of them the stamps of the last thread to read it and of the last to write it, or 0."""

    def __init__(self, start, data):
        self.start, self.data, self.history = start, data, np.zeros((2, len(data)), np.int64)

    @classmethod
    def of(cls, storage):
        start = storage.data_ptr()
        return cls(start, np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(start), np.uint8))


@numba.njit(cache=True)
def _stamp(number, barriers, warp_barriers):
    """A thread's number and its counts of barriers, in one integer that is never 0."""
    return (number + 1) * _MOST_BARRIERS**2 + barriers * _MOST_BARRIERS + warp_barriers


@numba.njit(cache=True)
def _judge(earlier, later, block, races):
    """Count a race in its place in `_SCOPES`, if nothing orders the accesses that have these two stamps."""
    one, other = earlier // _MOST_BARRIERS**2 - 1, later // _MOST_BARRIERS**2 - 1
    if earlier == 0 or one == other:
        return
    if one // block != other // block:
        races[0] += 1
    elif one // 32 != other // 32:
        races[1] += (earlier ^ later) // _MOST_BARRIERS % _MOST_BARRIERS == 0
    else:
        races[2] += (earlier ^ later) % _MOST_BARRIERS == 0


@numba.njit(cache=True)
def _access(start, data, history, addresses, waiting, values, access, ids, barriers, block, races):
    """Serve the waiting threads whose addresses are in one region, and return the first that still waits, or -1.

    Only a byte's last reader is remembered, so this can miss a race, but does not invent one. Storing the value that a
    byte already has is no access.
    """
    unserved, nbytes = -1, values.shape[1]
    for thread in np.flatnonzero(waiting):
        offset = addresses[thread] - start
        if not 0 <= offset <= len(data) - nbytes:
            unserved = thread if unserved < 0 else unserved
            continue
        waiting[thread] = False
        stamp, judged_read, judged_write = _stamp(ids[thread], barriers[thread, 0], barriers[thread, 1]), 0, 0
        for byte in range(nbytes):
            at = np.uint64(offset + byte)  # Numba would test a signed index for wrapping around.
            if access == _READ:
                values[thread, byte] = data[at]
            elif data[at] == values[thread, byte]:
                continue
            else:
                data[at] = values[thread, byte]
                # Neighbouring bytes mostly have one history, which needs judging only once.
                if history[_READ, at] != judged_read:
                    judged_read = history[_READ, at]
                    _judge(judged_read, stamp, block, races[_READ])
            if history[_WRITE, at] != judged_write:
                judged_write = history[_WRITE, at]
                _judge(judged_write, stamp, block, races[_WRITE])
            history[access, at] = stamp
    return unserved


def _live_storages():
    """The newest come first, since an engine has millions of objects and the storage that is sought is seldom old."""
    gc.unfreeze()  # vLLM freezes the objects of its start-up, which hides them.
    kinds = {torch.Tensor, torch.nn.Parameter}
    for generation in range(3):
        for each in reversed(gc.get_objects(generation)):
            if type(each) in kinds and each.is_cpu and torch._C._has_storage(each):
                yield each.untyped_storage()


class Memory:
    """What one launch can reach.

    Attributes:
        ids: The numbers in the launch of the threads that are running.
        barriers: For each of them, how many barriers it has passed of its whole program, and of any kind.
    """

    def __init__(self, tensors, block, shared_nbytes):
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self.regions = [_Region.of(storage) for storage in storages.values() if storage.nbytes()]
        self.tables = [region.data[: len(region.data) // 8 * 8].view(np.uint64).copy() for region in self.regions]
        self.block, self.shared_nbytes = block, shared_nbytes
        self.races = collections.Counter()

    def start(self, ids):
        """Give some whole programs their shared memory."""
        self.ids, self.barriers = ids, np.zeros((len(ids), 2), np.int32)
        self.shared_starts = np.arange(len(ids)) // self.block * self.shared_nbytes
        self.shared = _Region(0, np.full(len(ids) // self.block * self.shared_nbytes, 0xFF, np.uint8))

    def keep(self, threads):
        self.ids, self.barriers, self.shared_starts = (
            x[threads] for x in (self.ids, self.barriers, self.shared_starts)
        )

    def _region_at(self, address, nbytes):
        for region in self.regions:
            if 0 <= address - region.start <= len(region.data) - nbytes:
                return region
        for storage in itertools.chain(list(_reached), _live_storages()):
            if 0 <= address - storage.data_ptr() <= storage.nbytes() - nbytes and self._was_told_of(storage):
                _reached.add(storage)
                self.regions.append(_Region.of(storage))
                return self.regions[-1]
        return None

    def _was_told_of(self, storage):
        """Whether an argument held an address in the storage. If none did, the kernel has strayed there."""
        return any((table - np.uint64(storage.data_ptr()) < storage.nbytes()).any() for table in self.tables)

    def access(self, instruction, is_shared, addresses, threads, values, is_write):
        """Move `[threads, bytes]` values to or from the addresses of the chosen threads."""
        nbytes, chosen = values.shape[1], addresses[threads]
        if (chosen & (nbytes - 1)).any():
            raise Fault(f"misaligned at {instruction.where}: {instruction.text}")
        if is_shared and ((chosen < 0) | (chosen + nbytes > self.shared_nbytes)).any():
            raise Fault(f"outside shared memory at {instruction.where}: {instruction.text}")
        addresses = addresses + self.shared_starts if is_shared else addresses
        waiting, races = threads.copy(), np.zeros((2, len(_SCOPES)), np.int64)
        thread = waiting.argmax() if len(chosen) else -1
        while thread >= 0:
            region = self.shared if is_shared else self._region_at(int(addresses[thread]), nbytes)
            if region is None:
                raise Fault(f"out of bounds at {instruction.where}: {instruction.text}")
            request = addresses, waiting, values, int(is_write), self.ids, self.barriers, self.block, races
            thread = _access(region.start, region.data, region.history, *request)
        for earlier, scope in zip(*races.nonzero(), strict=True):
            space = "shared" if is_shared else "global"
            kind = f"{space} {_ACCESSES[is_write]} after {_ACCESSES[earlier]}, {_SCOPES[scope]}"
            self.races[kind, instruction.where] += 1
