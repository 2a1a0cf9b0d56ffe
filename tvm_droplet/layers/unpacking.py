"""A matmul whose weights alone are quantised. They are unpacked to floats in registers."""

from collections.abc import Mapping
from functools import partial

from tvm import relax, te, tirx

from ..graph.patterns import Graph, sizes_of, whole_numbers
from ..graph.relax_graph import named, operator_of
from ..loops.code import Code
from ..loops.formulas import Evaluation, Formulas, role
from .context import Context
from .dense import Dense
from .few_bits import FewBits, Packing
from .knob import Knob, fixed


class Unpacking(Dense):
    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if not (weights := few_bits_in(graph, call)):
            return None
        kernel = partial(formula, weights.levels.shape[-1], weights.packing, {})
        tensors = weights.packed(context)
        return graph.call_te(kernel, call.args[0], *tensors, **named("unpacking_matmul"))

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        """Its weights are made in the kernel."""
        return cls.role in formulas.roles and formulas.roles[cls.role].factors[1] in formulas.nests

    def make_knobs(self) -> list[Knob]:
        """The places in a word are written out, so that each shift is a constant."""
        own = {name: fixed(name, False) for name in ("prefetch", "stream")}
        own["unroll"] = fixed("unroll", self.steps[-1])
        return [own.get(knob.name, knob) for knob in super().make_knobs()]

    def weight_vector(self, code: Code, strip: tirx.Expr, steps: list[tirx.Expr]) -> tirx.Expr:
        unpacked = code.scratch((self.lanes,))
        for lane in code.in_tile(self.lanes):
            value = Evaluation(self.formulas).value(self.weights, (strip, *steps, lane))
            code.store(unpacked, [lane], value)
        return unpacked[code.vector(0)]


def few_bits_in(graph: Graph, call: relax.Call) -> FewBits | None:
    """The weights of such a matmul."""
    is_product = operator_of(call) == "matmul" and sizes_of(call) and sizes_of(call.args[0])
    return FewBits.of(graph, call.args[1]) if is_product else None


def formula(
    columns: int, packing: Packing, notes: Mapping[str, str], x: te.Tensor, *tensors: te.Tensor
) -> te.Tensor:
    strips, blocks, count, lanes = whole_numbers(tensors[0].shape)
    shape = strips, blocks, count, packing.places, lanes
    weights = te.compute(shape, lambda *i: packing.weight(tensors, *i), name="unpacked")
    extents = zip(shape[1:-1], "bwp", strict=True)
    steps = [te.reduce_axis((0, extent), name) for extent, name in extents]
    k = (steps[0] * count + steps[1]) * packing.places + steps[2]

    def element(*i: tirx.Var) -> tirx.Expr:
        return te.sum(x(*i[:-1], k) * weights(i[-1] // lanes, *steps, i[-1] % lanes), steps)

    return te.compute([*x.shape[:-1], columns], element, **role(Unpacking.role, notes))
