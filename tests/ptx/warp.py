"""One warp: its registers, its place in the code, and the instructions that lanes do together."""

from types import SimpleNamespace

import numpy as np

from ptx.arithmetic import U, decoded, encoded, low, result, width
from ptx.memory import GARBAGE, copy_tile, described_matrix
from ptx.syntax import listed

LANES, _END = np.arange(32), 10**9
_WITHOUT_EFFECT = ("fence", "membar", "setmaxnreg", "griddepcontrol")


class Warp:
    """A method `do_<name>` is an instruction. `active` is the lanes that run the present one."""

    def __init__(self, block, number):
        self.block, self.number, self.copies, self.groups = block, number, [], []
        self.registers = {name: np.full(32, v % 2**64, U) for name, v in block.named.items()}
        self.registers |= {"%tid.x": (LANES + 32 * number).astype(U), "%laneid": LANES.astype(U)}

    def run(self):
        """Lanes that have branched apart meet again, since those furthest behind go first."""
        program, counters = self.block.program, np.zeros(32, int)
        while (at := counters.min()) < _END:
            guard, name, operands, scope = program.code[at]
            self.active = counters == at
            counters[self.active] += 1
            if guard:
                self.active &= (self.get(guard.lstrip("!")) & U(1) == 1) != (guard[0] == "!")
            if not self.active.any() or name[0] in _WITHOUT_EFFECT:
                continue
            if name[0] in ("bra", "brx", "ret"):
                target = operands[-1] if operands else None
                if name[0] == "brx":
                    target = program.labels[target][self.one(operands[0])]
                found = program.labels.get(target, program.labels.get((target, scope)))
                counters[self.active] = found if target else _END
                yield True
            elif not hasattr(self, f"do_{name[0]}"):
                self.put(operands[0], result(name, [*map(self.get, operands[1:])]))
            elif ready := getattr(self, f"do_{name[0]}")(name, *operands):
                yield True
                while not ready():
                    yield False

    def get(self, operand):
        if operand[0] == "[":
            base, _, offset = operand.strip("[] ").partition("+")
            return self.get(base.strip()) + self.get(offset.strip() or "0")
        if operand not in self.registers:  # a literal, or a register that nothing has written
            number = GARBAGE << 24 if operand[0] == "%" or operand[0].isalpha() else None
            number = number or int(operand.replace("0f", "0x", operand[:2] == "0f").rstrip("U"), 0)
            self.registers[operand] = np.full(32, number % 2**64, U)
        return self.registers[operand]

    def one(self, operand):
        """Of the first active lane, as an int32."""
        return int(decoded(self.get(operand), "s32")[self.active][0])

    def put(self, operand, bits):
        whole = self.active.all()
        self.registers[operand] = bits if whole else np.where(self.active, bits, self.get(operand))

    def find(self, name, addresses, size):
        assert not (addresses % U(size)).any(), "an access is not aligned"
        if "global" in name:
            return self.block.memory.find(addresses, size)
        return self.block.shared, low(addresses, 32).astype(int)[:, None] + np.arange(size)

    def do_mov(self, name, target, source):
        targets, sources, size = listed(target), listed(source), width(name[-1])
        each = size // len(sources)
        bits = sum(low(self.get(one), each) << U(each * i) for i, one in enumerate(sources))
        for i, one in enumerate(targets):
            self.put(one, low(bits >> U(size // len(targets) * i), size // len(targets)))

    do_cvta = do_mov

    def do_elect(self, name, targets, members):
        self.put(targets.partition("|")[2], (self.active.argmax() == LANES).astype(U))

    def do_shfl(self, name, target, source, other, clamp, members):
        other = low(self.get(other), 5).astype(int)
        ways = {"idx": other, "bfly": LANES ^ other, "up": LANES - other * (other <= LANES)}
        self.put(target, self.get(source)[ways[name[2]]])

    def do_redux(self, name, target, source, members):
        total = {"max": np.max, "min": np.min, "add": np.sum}[name[2]]
        self.put(target, encoded(np.full(32, total(decoded(self.get(source), name[-1]))), name[-1]))

    # Memory

    def do_ld(self, name, targets, address):
        targets, size = listed(targets), width(name[-1]) // 8
        words = np.zeros((len(targets), 32), U)
        if "param" in name:
            words[0] = self.get(address)
        else:
            held, at = self.find(name, self.get(address)[self.active], size * len(targets))
            words[:, self.active] = held[at].view(f"u{size}").T
        for target, bits in zip(targets, words, strict=True):
            self.put(
                target, encoded(decoded(bits, name[-1]), "b64") if name[-1][0] == "s" else bits
            )

    def do_st(self, name, address, sources):
        words = np.stack([self.get(one)[self.active] for one in listed(sources)], 1)
        words = words.astype(f"u{width(name[-1]) // 8}").view(np.uint8)
        held, at = self.find(name, self.get(address)[self.active], words.shape[1])
        held[at] = words

    def _matrix_bytes(self, name, address, count):
        """[matrix, lane, byte]. Each of the first lanes names one row of eight halves."""
        at = self.find("shared", self.get(address)[: 8 * count], 16)[1].reshape(-1, 8, 8, 2)
        return (at.transpose(0, 2, 1, 3) if "trans" in name else at).reshape(-1, 32, 4)

    def do_ldmatrix(self, name, targets, address):
        places = self._matrix_bytes(name, address, len(listed(targets)))
        for target, at in zip(listed(targets), places, strict=True):
            self.put(target, np.ascontiguousarray(self.block.shared[at]).view("u4")[:, 0].astype(U))

    def do_stmatrix(self, name, address, sources):
        places = self._matrix_bytes(name, address, len(listed(sources)))
        for source, at in zip(listed(sources), places, strict=True):
            self.block.shared[at] = self.get(source).astype("u4").view(np.uint8).reshape(32, 4)

    def _land(self, copies):
        for at, content in copies:
            self.block.shared[at] = content

    def do_cp(self, name, *operands):
        if "commit_group" in name:
            self.groups, self.copies = [*self.groups, self.copies], []
        elif "wait_group" in name:
            while len(self.groups) > int(operands[0]):
                self._land(self.groups.pop(0))
        elif name[2] == "mbarrier":
            self._land(self.copies)
            self.copies = []
            self._signal(operands[0], self.active.sum())
        elif "prefetch" in name:
            (address,), size = self.get(operands[0])[self.active], self.one(operands[1])
            assert (address % 16, size % 16, size > 0) == (0, 0, True)
            self.block.memory.find(np.array([address]), size)
        elif "tensor" in name:
            (x, rows), start = self.block.tma, self.one(operands[0])
            column, row = map(self.one, listed(listed(operands[1][1:-1])[1]))
            size = copy_tile(self.block.shared, start, x, row, column, rows)
            self._signal(operands[2], 0, -size * self.active.sum())
        else:
            target, source, size, wanted = (*operands, operands[2])[:4]
            at = self.find("shared", self.get(target)[self.active], self.one(size))[1]
            content, read = np.zeros(at.shape, np.uint8), self.get(wanted)[self.active] > 0
            if read.any():
                held, origin = self.find(name, self.get(source)[self.active][read], self.one(size))
                content[read] = held[origin]
            self.block.shared[at] = GARBAGE
            self.copies.append((at, content))

    # Barriers. One that waits returns a function that says when it may go on.

    def do_bar(self, name, number, threads=None):
        if "warp" in name:
            return None
        state = self.block.barriers.setdefault(self.one(number), SimpleNamespace(here=0, phase=0))
        state.here, phase = state.here + 32, state.phase
        if state.here == (self.one(threads) if threads else self.block.program.threads):
            state.here, state.phase = 0, phase + 1
        return lambda: state.phase > phase

    do_barrier = do_bar

    def _signal(self, address, arrivals, expected_bytes=0):
        state = self.block.mbarriers[self.one(address)]
        state.left, state.bytes = state.left - arrivals, state.bytes + expected_bytes
        assert state.left >= 0, "more arrivals than the barrier counts"
        if state.left == state.bytes == 0:
            state.left, state.phase = state.count, state.phase + 1

    def do_mbarrier(self, name, first, second, third="0"):
        if "init" in name:
            state = SimpleNamespace(count=int(second), left=int(second), bytes=0, phase=0)
            self.block.mbarriers[self.one(first)] = state
            return None
        if "arrive" in name:
            lanes = self.active.sum()
            return self._signal(second, lanes, lanes * int(third) * ("expect_tx" in name))
        state, parity = self.block.mbarriers[self.one(second)], self.one(third) & 1
        self.put(first, np.ones(32, U))
        return lambda: state.phase % 2 != parity

    # Tensor cores

    def _fragments(self, registers, kind):
        """Each register is eight rows, and each four lanes share one row."""
        size = width(kind)
        shifts = np.arange(0, 32, size).astype(U)
        words = (low(self.get(one)[:, None] >> shifts, size) for one in listed(registers))
        return [decoded(bits, kind).reshape(8, -1).astype(float) for bits in words]

    def _left(self, registers, kind):
        a = self._fragments(registers, kind)
        return np.block([[a[0], a[2]], [a[1], a[3]]])

    def _accumulate(self, targets, product, sums, kind):
        by_lane = product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
        by_lane += decoded(np.stack([*map(self.get, listed(sums))]), kind) if sums else 0
        for target, bits in zip(listed(targets), encoded(by_lane, kind), strict=True):
            self.put(target, bits)

    def do_mma(self, name, targets, a, b, sums):
        product = self._left(a, name[-3]) @ np.hstack(self._fragments(b, name[-3])).T
        self._accumulate(targets, product, sums, name[-4])

    def do_wgmma(self, name, *operands):
        """A warp has 16 of the 64 rows."""
        if name[1] != "mma_async":
            return
        (sums, a, b, add, *options), kind = operands, name[-2]

        def matrix(operand, rows, option):
            transposed = width(kind) == 16 and options[option] == "1"
            return described_matrix(
                self.block.shared, int(self.get(operand)[0]), rows, kind, transposed
            )

        rows = self.number % 4 * 16 + np.arange(16)
        left = self._left(a, kind) if a[0] == "{" else matrix(a, rows, -2)
        product = left @ matrix(b, np.arange(2 * len(listed(sums))), -1).T
        self._accumulate(sums, product, sums if self.one(add) else None, name[-3])
