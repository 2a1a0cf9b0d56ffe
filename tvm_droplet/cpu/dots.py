"""The instructions that add up products of small integers in 32 bits. None can saturate."""

from collections.abc import Collection
from functools import reduce
from typing import Any, NamedTuple

from tvm import tirx
from tvm.target import Target, codegen

_X86 = "llvm.x86."


class Dot(NamedTuple):
    """Each lane takes a `group` of neighbours from both operands. The second is signed."""

    left: str
    group: int

    def added(self, sums: Any, left: Any, right: Any, features: Collection[str]) -> Any:
        """On a CPU without such an instruction, in plain arithmetic."""
        lanes = sums.ty.dtype.lanes
        kind = f"int32x{lanes}"
        right = right.astype(f"int{32 // self.group}x{lanes * self.group}")
        if self.feature(lanes, features) is None:
            wide = f"int32x{lanes * self.group}"
            products = left.astype(wide) * right.astype(wide)
            places = (range(first, lanes * self.group, self.group) for first in range(self.group))
            return reduce(tirx.Add, (tirx.Shuffle([products], list(at)) for at in places), sums)
        _, name = _FORMS[self, lanes]
        if self == PAIRS:
            return sums + tirx.call_llvm_pure_intrin(kind, name, left, right)
        # This LLVM wants bytes here, and TVM's own intrinsics give it words.
        left = tirx.reinterpret(str(right.ty), left)
        return tirx.call_llvm_pure_intrin(kind, name, sums, left, right)

    def feature(self, lanes: int, features: Collection[str]) -> str | None:
        """The one of these that has the instruction for so many lanes."""
        needed, _ = _FORMS.get((self, lanes), (None, None))
        return needed if needed in features else None


#: Widened to 16 bits. x86's instruction for bytes alone adds its pairs in 16 bits, and saturates.
PAIRS = Dot("int16", 2)
VNNI, SDOT = Dot("uint8", 4), Dot("int8", 4)
DOTS = {dot.left: dot for dot in (PAIRS, VNNI, SDOT)}
_FORMS = {
    (PAIRS, 4): ("sse2", _X86 + "sse2.pmadd.wd"),
    (PAIRS, 8): ("avx2", _X86 + "avx2.pmadd.wd"),
    (PAIRS, 16): ("avx512bw", _X86 + "avx512.pmaddw.d.512"),
    (VNNI, 8): ("avxvnni", _X86 + "avx512.vpdpbusd.256"),
    (VNNI, 16): ("avx512vnni", _X86 + "avx512.vpdpbusd.512"),
    (SDOT, 4): ("dotprod", "llvm.aarch64.neon.sdot"),
}


def features_of(target: Target) -> frozenset[str]:
    return frozenset(map(str, codegen.llvm_get_cpu_features(target)))


def best_dot(lanes: int, features: Collection[str]) -> Dot:
    native = (dot for dot in (VNNI, SDOT) if dot.feature(lanes, features))
    return next(native, PAIRS)
