"""Seeded loop nests as scientists write them: in place, triangular, imperfect and mislabelled.

They compute in unsigned integers, which wrap. So any order of a sum gives the same bits, and any
broken dependence gives others.
"""

import numpy as np
import tvm
from tvm.script import tirx as T

_NAMES = "ijkl"


class _Writer:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.size = self.pick([5, 9, 16, 19, 24, 37])
        self.dtype = self.pick(["uint32", "uint32", "uint64"])
        self.has_blocks = self.chance(0.4)
        self.lines, self.blocks = [], 0

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def source(self):
        side = 2 * self.size + 4
        shapes = {name: (side, side) for name in "ABC"} | {name: (side,) for name in "xy"}
        parameters = [
            f'{name}: T.Buffer({shape}, "{self.dtype}")' for name, shape in shapes.items()
        ]
        parameters.append(f'where: T.Buffer(({side},), "int32")')
        self.lines = ["@T.prim_func(s_tir=True)", f"def nest({', '.join(parameters)}):"]
        self.emit(1, f'total = T.alloc_buffer((1,), "{self.dtype}")')
        for _ in range(self.pick([1, 1, 2])):
            self.loop([], self.pick([1, 2, 2, 3, 3, 3, 4] if self.size < 20 else [2, 2, 3]))
        return "\n".join(self.lines)

    def emit(self, depth, text):
        self.lines.append("    " * depth + text)

    def loop(self, around, depth):
        name, n = _NAMES[len(around)], self.size
        bounds = [f"{n}"] * 4 + [f"1, {n - 1}", f"2, {n}", f"1, {n}, 2"]
        for outer in around[-2:]:
            bounds += [f"{outer} + 1", f"{outer}", f"{outer}, {n}", f"{outer} + 1, {n}"]
            bounds += [f"T.max(0, {outer} - 3), T.min({n}, {outer} + 4)"]
        self.emit(len(around) + 1, f"for {name} in range({self.pick(bounds)}):")
        inside = [*around, name]
        if len(inside) == depth:
            for _ in range(self.pick([1, 1, 1, 2, 3])):
                self.statement(inside)
        elif len(inside) == depth - 1 and self.chance(0.15):
            self.sum_in_a_scalar(inside)
        else:
            for part in self.pick(["l", "l", "l", "l", "sl", "ls", "sls", "ll"]):
                self.loop(inside, depth) if part == "l" else self.statement(inside)

    def sum_in_a_scalar(self, around):
        depth, name = len(around) + 1, _NAMES[len(around)]
        if self.chance(0.8):
            self.emit(depth, f"total[0] = {self.element(around)}")
        else:  # it then goes on from the step before
            self.lines.insert(3, f"    total[0] = T.{self.dtype}(1)")
        self.emit(depth, f"for {name} in range({self.pick([self.size, around[-1]])}):")
        self.emit(depth + 1, f"total[0] = total[0] + {self.product([*around, name])}")
        self.emit(depth, f"{self.element(around)} = total[0]")

    def statement(self, around):
        depth = len(around) + 1
        if self.chance(0.2):
            a, b = self.pick(around), self.pick(around)
            tests = [f"{a} <= {b} + 1", f"{a} + {b} < {self.size}", f"{a} != {b}", f"{a} % 3 == 0"]
            tests += [f"{a} == 2", f"2 * {a} >= {b} + 3", f"x[{a}] < y[{b}]"]
            self.emit(depth, f"if {self.pick(tests)}:")
            depth += 1
        if self.has_blocks:
            self.blocks += 1
            self.emit(depth, f'with T.sblock("block{self.blocks}"):')
            depth += 1
            for name in around:
                label = self.pick(["spatial", "spatial", "reduce"])
                self.emit(depth, f"v{name} = T.axis.{label}({self.size}, {name})")
            around = [f"v{name}" for name in around]
        place = self.element(around, is_stored=True)
        term = self.product(around, avoiding=place[0] if self.chance(0.6) else "")
        forms = [f"{place} + {term}"] * 4 + [f"{place} - {term}", f"T.max({place}, {term})", term]
        forms += [f"{term} + {self.element(around)}", f"{place} * T.{self.dtype}(3) + {term}"]
        if place[0].isupper():  # with an element of its own row, as in shortest paths
            forms.append(f"{term} + {place.rsplit(',', 1)[0]}, {self.pick(around)} + 1]")
        self.emit(depth, f"{place} = {self.pick(forms)}")

    def product(self, around, avoiding=""):
        return " * ".join(self.element(around, avoiding=avoiding) for _ in range(self.pick([1, 2])))

    def element(self, around, *, is_stored=False, avoiding=""):
        tensor = self.pick([name for name in "ABCABCxy" if name != avoiding])
        names = list(self.rng.permutation(around * 2 if len(around) == 1 else around))
        if self.chance(0.5):  # in the order of the loops, as most indices are
            names = sorted(names[:2])
        indices = (self.index(name, around, is_stored) for name in names[: 1 + tensor.isupper()])
        return f"{tensor}[{', '.join(indices)}]"

    def index(self, name, around, is_stored):
        odd = [f"{name} + {self.pick(around)}", f"{self.size} - {name}", f"2 * {name}", "1"]
        odd += [f"{name} // 2", f"where[{name}]"]
        if self.chance(0.1):
            return self.pick(odd)
        return f"{name} + {self.pick([1] * (9 if is_stored else 4) + [0, 2])}"


def source_of(seed):
    return _Writer(seed).source()


def nest_of(seed):
    return tvm.script.from_source(source_of(seed), {"T": T}, check_well_formed=False)
