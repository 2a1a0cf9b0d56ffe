"""Lengths and positions that are known only at the call, and may then be out of range."""

from tvm import relax, te
from tvm.relax import op

from ....shapes.sizes import Extent, varies
from .node import Node, constant, constant_like, constant_of

_OPAQUE = 8  # TVM's OpPatternKind of a kernel that is fused with no other, and so keeps its name


def checked(
    node: Node, name: str, values: relax.Expr, most: Extent, least: Extent = 0
) -> relax.Expr:
    """The values in int64. Any that is not from `least` to `most` raises `InputError`.

    They go through a table of the valid ones, in a kernel that `verify.guards` guards. Its error
    gives the kernel's name, which holds `name`.
    """
    if (known := constant_of(values)) is not None and not varies([most]):
        if ((known < least) | (known > most)).any():
            raise ValueError(f"a value of its constant {name} is out of range")
        return constant(known, "int64")

    def look_up(valid: te.Tensor, given: te.Tensor) -> te.Tensor:
        return te.compute(given.shape, lambda *i: valid(given(*i).astype("int64") - least))

    return node.builder.emit_te(
        look_up,
        node.steps(most - least + 1, least),
        values,
        primfunc_name_hint=f"range_check_of_{name}",
        # Without a mark, the checks of two inputs could be equal, and would then share one name.
        primfunc_attrs={"op_pattern": _OPAQUE, "droplet.checks": name},
    )


def not_negative(node: Node, name: str, values: relax.Expr) -> relax.Expr:
    """As `checked`, without an upper limit."""
    zeros = checked(node, name, node.apply("Min", values, constant_like(values, 0)), 0)
    return node.emit(op.add(op.astype(values, "int64"), zeros))
