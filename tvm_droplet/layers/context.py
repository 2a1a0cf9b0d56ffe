"""What the layers of one graph share while they are being found."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax

from ..cpu.arithmetics import Arithmetic
from ..cpu.cpu import Cpu
from ..cpu.microkernels import Microkernel
from ..graph.choices import Choices
from ..graph.constants import constant
from ..graph.observed import observed_calls
from ..graph.relax_graph import WEIGHT_TYPES, constant_bytes
from ..graph.tied_weights import lookup_shapes
from .channels import Channels

_MOST_WEIGHT_BYTES = 1 << 30
_MOST_INTEGER_GROWTH = 0.25  # people also quantise for the size
_INTEGER_BYTES = 4  # of a quantised weight in the graph, which has one in the file

#: Packed weights, by the constant that they come from and by their form.
Packings = dict[tuple[relax.Expr, str], relax.Expr]


class Rounding(NamedTuple):
    """The arithmetic that a lowering gives to every layer that can take it."""

    arithmetic: Arithmetic
    #: By the constant with a layer's weights, what its input has been like on examples.
    channels: Mapping[relax.Expr, Channels]


class Context:
    def __init__(
        self,
        mod: tvm.IRModule,
        cpu: Cpu,
        choices: Choices,
        earlier: Packings,
        points: Sequence[Mapping[str, int]],
        *,
        may_transform: bool,
        may_take_bytes: bool = False,
        rounding: Rounding | None = None,
    ) -> None:
        """`earlier` has the weights as another lowering of this graph has packed them."""
        self._mod, self._earlier = mod, earlier
        self.cpu, self.choices, self.packings = cpu, choices, Packings()
        #: The values of the sizes' variables at each point that is tuned.
        self.points = points
        #: Whether floats may be multiplied in ways that round more than the direct one does.
        self.may_transform = may_transform
        #: Whether activations may be rounded to bytes, where the file asks for that.
        self.may_take_bytes = may_take_bytes
        self.rounding = rounding
        #: By how many bytes transforms may still make the weights grow: all, and quantised ones.
        self.spare_bytes = _MOST_WEIGHT_BYTES - constant_bytes(mod)
        self.spare_integer_bytes = _MOST_INTEGER_GROWTH * constant_bytes(mod) / _INTEGER_BYTES

    @property
    def lanes(self) -> int:
        return self.cpu.lanes()

    @property
    def microkernel(self) -> Microkernel | None:
        """That of the `rounding`."""
        return self.rounding.arithmetic.microkernel_on(self.cpu) if self.rounding else None

    @cached_property
    def observed(self) -> set[relax.Call]:
        """The calls whose roundings a floor or a comparison can see."""
        return observed_calls(self._mod)

    @cached_property
    def float_types(self) -> set[str]:
        """Float32, and those that the file has its weights in."""
        return {"float32", *map(str, self._mod.attrs.get(WEIGHT_TYPES, ()))}

    @cached_property
    def table_shapes(self) -> set[tuple[int, ...]]:
        """Those of the constants in which rows are looked up."""
        return lookup_shapes(self._mod)

    def packed(self, source: relax.Expr, form: str, pack: Callable[[], np.ndarray]) -> relax.Expr:
        """A constant in another form. Each is made once, however many layers read it."""
        key = source, form
        if key not in self.packings:
            self.packings[key] = self._earlier[key] if key in self._earlier else constant(pack())
            self.spare_bytes -= np.from_dlpack(self.packings[key].value).nbytes
            self.spare_bytes += np.from_dlpack(source.value).nbytes
        return self.packings[key]
