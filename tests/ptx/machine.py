"""Running a launch: many threads at once, and of those that have diverged, the ones furthest behind first."""

import functools

import numpy as np

from . import arithmetic, warp
from .memory import Fault, Memory
from .parsing import SIZES, TYPES, UNSIGNED, listed
from .registers import Registers

_ON_REGISTERS = {name[3:]: f for module in (arithmetic, warp) for name, f in vars(module).items() if name[:3] == "do_"}


# More at once would not fit the CPU's caches.
_MOST_THREADS = 2**14


class Machine:
    """Runs one launch, and counts for each warp the instructions that it `issued` and its `waits`.

    A wait is a trip to global memory that cannot overlap another, if every load goes as early as its address and the
    last branch allow.
    """

    def __init__(self, program, arguments, tensors, grid, metadata):
        self.program, self.code, self.labels = program, program.code, program.labels
        self.grid, self.block = grid, 32 * metadata.num_warps
        # The last parameters are for scratch memory, which no kernel here uses.
        self.arguments = np.zeros(len(program.parameters), np.uint64)
        self.arguments[: len(arguments)] = [argument % 2**64 for argument in arguments]
        self.memory = Memory(tensors, self.block, metadata.shared)
        self.issued, self.waits = np.zeros((2, np.prod(grid) * metadata.num_warps), np.int64)

    def run(self, counts_waits):
        ids = np.arange(32 * len(self.issued))
        for first in range(0, len(ids), _MOST_THREADS):
            self._start(ids[first : first + _MOST_THREADS])
            self._run(counts_waits)

    @property
    def lane(self):
        return self.memory.ids % 32

    def _start(self, ids):
        self.registers, self._depths = Registers(len(ids)), {}
        self.memory.start(ids)
        special = {"%tid.x": ids % self.block, "%laneid": self.lane, "global_smem": 0 * ids}
        places = np.unravel_index(ids // self.block, self.grid, order="F")
        for axis, size, index in zip("xyz", self.grid, places, strict=True):
            special |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": np.full(len(ids), size)}
        special |= {name: np.full(len(ids), index) for index, name in enumerate(self.program.parameters)}
        self.registers.values.update({name: value.astype(np.uint32) for name, value in special.items()})
        self._waits, self._waits_at_branch = np.zeros((2, len(ids) // 32), np.int64)

    def _keep(self, threads):
        """Drop the other threads, whose programs have ended."""
        self.registers.keep(threads)
        self.memory.keep(threads)
        warps = threads[::32]
        self._waits, self._waits_at_branch = self._waits[warps], self._waits_at_branch[warps]
        self._depths = {name: depth[warps] for name, depth in self._depths.items()}

    @np.errstate(all="ignore")
    def _run(self, counts_waits):
        registers, end, joins = self.registers, len(self.code), set(self.labels.values())
        place, parked = np.zeros(registers.n, np.int64), np.zeros(registers.n, bool)
        is_last = np.array([each.name == "ret" and each.guard is None for each in self.code] + [True])
        while (running := (~is_last[place]).reshape(-1, self.block).any(1).repeat(self.block)).any():
            if running.mean() <= 0.5:
                self._keep(running)
                place, parked = place[running], parked[running]
            if not (runnable := (place < end) & ~parked).any():
                raise Fault(f"threads wait at different barriers, one of them {self.code[place.min()].where}")
            first = at = place[runnable].min()
            active = place == at
            parked &= ~active
            warps, others_run = active.reshape(-1, 32).any(1), not (active | is_last[place]).all()
            while True:
                each = self.code[at]
                if others_run and "sync" in each.modifiers and (early := self._too_early(each, active, place)).any():
                    place[active], parked = at, parked | early
                    if at > first:
                        break
                    active = active & ~early
                    if not (warps := active.reshape(-1, 32).any(1)).any():
                        break
                if counts_waits:
                    self._count_waits(each, warps)
                registers.mask = active if each.guard is None else active & registers.get(each.guard, "pred")
                registers.is_masked = others_run or each.guard is not None
                at += 1
                if each.name in ("bra", "ret", "exit"):
                    place[active] = at
                    place[registers.mask] = self.labels[each.operands[0]] if each.name == "bra" else end
                    break
                if (on_memory := getattr(self, f"_do_{each.name}", None)) is not None:
                    on_memory(each)
                else:
                    _ON_REGISTERS.get(each.name, arithmetic.do_operation)(registers, each)
                if at in joins:
                    place[active] = at
                    break
            self.issued[self.memory.ids[::32] // 32] += warps * (at - first)
            self.waits[self.memory.ids[::32] // 32] = self._waits

    def _too_early(self, each, active, place):
        """The threads that must wait here for others of their program or warp."""
        group = self.block if each.name in ("bar", "barrier") and "warp" not in each.modifiers else 32
        return active & ~(active | (place == len(self.code))).reshape(-1, group).all(1).repeat(group)

    def _count_waits(self, each, warps):
        depths = (self._depths[name] for name in each.sources if name in self._depths)
        depth = functools.reduce(np.maximum, depths, 0 * self._waits)
        self._waits = np.maximum(self._waits, depth * warps)
        if each.name == "bra":
            self._waits_at_branch = np.where(warps, self._waits, self._waits_at_branch)
        elif each.name == "ld" and "global" in each.modifiers:
            depth = np.maximum(depth, self._waits_at_branch) + 1
        for target in each.targets:
            self._depths[target] = np.where(warps, depth, self._depths.get(target, 0))

    def _access(self, each, operand, values, is_write, threads=None, is_shared=None):
        if is_shared is None:
            is_shared = any(modifier.startswith("shared") for modifier in each.modifiers)
        base, *offset = operand.strip("[] ").replace(" ", "").split("+")
        addresses = self.registers.get(base, "s32" if is_shared else "s64") + np.int64(sum(int(x, 0) for x in offset))
        threads = self.registers.mask if threads is None else threads
        self.memory.access(each, is_shared, addresses, threads, values, is_write)
        return values

    def _load(self, each, nbytes, threads=None, is_shared=None):
        values = np.zeros((self.registers.n, nbytes), np.uint8)
        return self._access(each, each.operands[1], values, False, threads, is_shared)

    def _do_ld(self, each):
        registers, kind = self.registers, each.types[0]
        if any(modifier.startswith("param") for modifier in each.modifiers):
            bits = self.arguments[registers.get(each.operands[1].strip("[] "), "u32") % len(self.arguments)]
            return registers.put(each.targets[0], bits.astype(UNSIGNED[8 * SIZES[kind]]).view(TYPES[kind]))
        values = self._load(each, len(each.targets) * SIZES[kind]).view(TYPES[kind])
        for target, column in zip(each.targets, values.T, strict=True):
            registers.put(target, column)

    def _do_st(self, each):
        values = np.column_stack([self.registers.get(x, each.types[0]) for x in listed(each.operands[1])])
        self._access(each, each.operands[0], values.view(np.uint8), True)

    def _do_cp(self, each):
        """An asynchronous copy to shared memory, which is made at once. It reads all its bytes, or fills in zeros."""
        if each.modifiers[1] in ("commit_group", "wait_group", "wait_all"):
            return
        if each.modifiers[1] not in ("ca", "cg"):
            raise NotImplementedError(each.text)
        reading = self.registers.mask & (self.registers.get(each.operands[-1], "u32") > 0)
        self._access(each, each.operands[0], self._load(each, int(each.operands[2], 0), reading, False), True)

    def _matrices(self, each, tiles):
        return np.ascontiguousarray(tiles.swapaxes(2, 3) if "trans" in each.modifiers else tiles)

    def _do_ldmatrix(self, each):
        if "b16" not in each.modifiers and not {"m16n16", "b8"} <= {*each.modifiers}:
            raise NotImplementedError(each.text)
        rows = self._load(each, 16, self.registers.mask & (self.lane < 8 * len(each.targets)))
        shaped = rows.view(np.uint16).reshape(-1, 4, 8, 8) if "b16" in each.modifiers else rows.reshape(-1, 2, 16, 16)
        tiles = self._matrices(each, shaped).view(np.uint32).reshape(-1, 4, 32)
        for index, target in enumerate(each.targets):
            self.registers.put(target, tiles[:, index].reshape(-1))

    def _do_stmatrix(self, each):
        if "b16" not in each.modifiers:
            raise NotImplementedError(each.text)
        tiles, sources = np.zeros((self.registers.n // 32, 4, 8, 8), np.uint16), each.operands[1]
        for index, source in enumerate(sources):
            tiles[:, index] = self.registers.get(source, "b32").view(np.uint16).reshape(-1, 8, 8)
        rows = self._matrices(each, tiles).reshape(-1, 8).view(np.uint8)
        self._access(each, each.operands[0], rows, True, self.registers.mask & (self.lane < 8 * len(sources)))

    def _do_prefetch(self, each):
        """A hint to the caches, as the next is."""

    _do_createpolicy = _do_prefetch

    def _do_bar(self, each):
        self.memory.barriers[:, int("warp" in each.modifiers) :] += self.registers.mask[:, None]

    _do_barrier = _do_bar
