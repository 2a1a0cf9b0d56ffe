"""Loop forms of the operators whose stock forms call the C library, and so cannot vectorise."""

import math
from collections.abc import Callable

from tvm import relax, te, tirx, topi

_Rule = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


def vectorisable_rules() -> dict[str, _Rule]:
    """Rules for ``LegalizeOps``. They use TOPI's polynomials, which exist for float32 only."""
    rules: dict[str, _Rule] = {
        "relax.erf": lambda builder, call: builder.call_te(topi.fast_erf, call.args[0]),
        "relax.tanh": lambda builder, call: builder.call_te(topi.fast_tanh, call.args[0]),
        "relax.sigmoid": lambda builder, call: builder.call_te(sigmoid, call.args[0]),
        "relax.nn.gelu": lambda builder, call: builder.call_te(gelu, call.args[0]),
        "relax.nn.softmax": lambda builder, call: builder.call_te(
            topi.nn.fast_softmax, call.args[0], call.attrs.axis, primfunc_name_hint="softmax"
        ),
    }
    return {name: _for_float32(rule) for name, rule in rules.items()}


def _for_float32(rule: _Rule) -> _Rule:
    def apply(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        chosen = rule if str(call.args[0].ty.dtype) == "float32" else call.op.get_attr("FLegalize")
        return chosen(builder, call)

    return apply


def sigmoid(x: te.Tensor) -> te.Tensor:
    decay = topi.fast_exp(topi.negative(x))
    return te.compute(x.shape, lambda *i: 1.0 / (1.0 + decay(*i)), name="sigmoid")


def gelu(x: te.Tensor) -> te.Tensor:
    scaled = te.compute(x.shape, lambda *i: x(*i) * math.sqrt(0.5), name="scaled")
    erf = topi.fast_erf(scaled)
    return te.compute(x.shape, lambda *i: 0.5 * x(*i) * (1.0 + erf(*i)), name="gelu")


def layer_norm(
    x: te.Tensor, scale: te.Tensor, bias: te.Tensor, first_axis: int, epsilon: float
) -> te.Tensor:
    """Normalise in two passes. ``scale`` and ``bias`` broadcast against ``x``."""
    rows, extents = x.shape[:first_axis], x.shape[first_axis:]
    share = tirx.const(1.0 / math.prod(map(int, extents)), x.dtype)

    def row_sums(name: str, term: Callable[[tirx.Expr, tuple], tirx.Expr]) -> te.Tensor:
        axes = [te.reduce_axis((0, extent), name="k") for extent in extents]
        return te.compute(rows, lambda *i: te.sum(term(x(*i, *axes), i), axis=axes), name=name)

    total = row_sums("total", lambda value, _: value)
    squares = row_sums(
        "squares", lambda value, i: (value - total(*i) * share) * (value - total(*i) * share)
    )
    inverse_deviation = te.compute(
        rows,
        lambda *i: te.rsqrt(squares(*i) * share + tirx.const(epsilon, x.dtype)),
        name="inverse_deviation",
    )
    normalised = te.compute(
        x.shape,
        lambda *i: (x(*i) - total(*i[:first_axis]) * share) * inverse_deviation(*i[:first_axis]),
        name="normalised",
    )
    return topi.add(topi.multiply(normalised, scale), bias)
