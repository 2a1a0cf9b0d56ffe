"""A kernel as a list of stores, each with its loops and its conditions.

Blocks only pass on their bindings, predicates and first values. How their axes are labelled decides
nothing else.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad
from tvm.s_tir import SBlockRealize

from ..code import Tensor, index
from ..loop_nest import nodes_of
from .affine import (
    Loop,
    Range,
    Variable,
    expression,
    inequalities_of,
    linear,
    range_of,
    without_needless_quotients,
)
from .inequalities import Linear, difference

_PURE_EFFECTS = 0, 1  # TVM's kinds of call: annotations of values, and pure ones


class Unanalysable(Exception):
    """It says where the kernel does what, in words that go on a sentence."""


@dataclass(frozen=True, eq=False)
class Statement:
    name: str  # of its block, or else of its tensor
    loops: tuple[Loop, ...]
    #: Beside its loops' bounds, it runs where these forms are at least 0 and these values true.
    guards: tuple[Linear, ...]
    conditions: tuple[tirx.Expr, ...]
    #: The element that it stores to, as a load of it.
    place: TensorLoad
    value: tirx.Expr

    @property
    def tensor(self) -> Tensor:
        return self.place.source

    @functools.cached_property
    def loads(self) -> list[TensorLoad]:
        return nodes_of([self.value, *self.place.indices, *self.conditions], TensorLoad)

    @property
    def constraints(self) -> list[Linear]:
        return [*(bound for loop in self.loops for bound in loop.bounds), *self.guards]

    def with_loads(self, change: Callable[[TensorLoad], tirx.Expr]) -> "Statement":
        """Its place too is changed."""
        place, value, *conditions = (
            tvm_ffi.structural_map(x, (TensorLoad, change))
            for x in (self.place, self.value, *self.conditions)
        )
        return replace(self, place=place, value=value, conditions=tuple(conditions))


def shared_loops(statements: Sequence[Statement]) -> tuple[Loop, ...]:
    """Those that are around them all."""
    levels = zip(*(statement.loops for statement in statements), strict=False)
    return tuple(level[0] for level in levels if len(set(level)) == 1)


def without_indices(value: tirx.Expr) -> tirx.Expr:
    """With a plain name for each load, so that only its own arithmetic is counted."""
    return tvm_ffi.structural_map(value, (TensorLoad, lambda x: tvm.ir.Var("load", str(x.ty))))


class Temporary(NamedTuple):
    tensor: Tensor
    loops: tuple[Loop, ...]  # in each of whose steps it is a new one


@dataclass(frozen=True)
class _Scope:
    name: str = ""
    loops: tuple[Loop, ...] = ()
    guards: tuple[Linear, ...] = ()
    conditions: tuple[tirx.Expr, ...] = ()


@dataclass
class Reader:
    """Use `read`."""

    written: set[Tensor]
    _stores: Counter[Tensor]
    statements: list[Statement] = field(default_factory=list)
    temporaries: list[Temporary] = field(default_factory=list)
    _ranges: dict[Hashable, Range | None] = field(default_factory=dict)
    #: Integers that are stored once, and so may be mere names, with the scope that declares each.
    _names: dict[Tensor, _Scope] = field(default_factory=dict)
    _values: dict[Variable, tirx.Expr] = field(default_factory=dict)
    _tensors: dict[Tensor, Callable[[Sequence[tirx.Expr]], TensorLoad]] = field(
        default_factory=dict
    )

    @staticmethod
    def read(func: tirx.PrimFunc) -> "Reader":
        """Raises `Unanalysable`."""
        stores = Counter(store.buffer for store in nodes_of(func.body, tirx.BufferStore))
        written = set(stores)
        matches = [
            x for block in nodes_of(func.body, tvm.s_tir.SBlock) for x in block.match_buffers
        ]
        for match in matches:  # the innermost come first
            written |= {match.source.source} if match.buffer in written else set()
        # A view of a scalar may store to it under another name.
        reader = Reader(written, Counter() if matches else stores)
        for tensor in func.params:
            if not tirx.is_buffer_var(tensor) or not _is_fixed(tensor):
                raise Unanalysable(f"its parameter '{tensor.name}' is no tensor of fixed sizes")
            reader._tensors[tensor] = functools.partial(reader._load, tensor)
        reader._visit(func.body, _Scope())
        return reader

    def _visit(self, node: tirx.Stmt, scope: _Scope) -> None:
        if isinstance(node, tirx.SeqStmt):
            for inner in node.seq:
                self._visit(inner, scope)
        elif isinstance(node, tirx.For):
            self._visit(node.body, replace(scope, loops=(*scope.loops, self._loop(node, scope))))
        elif isinstance(node, SBlockRealize):
            self._block(node, scope)
        elif isinstance(node, tirx.IfThenElse):
            condition = self._settled(node.condition, scope)
            self._visit(node.then_case, _where(scope, condition))
            if node.else_case is not None:
                self._visit(node.else_case, _where(scope, tirx.Not(condition)))
        elif isinstance(node, tirx.BufferStore):
            place = self._element(node.buffer, [self._value(x, scope) for x in node.indices], scope)
            value = self._value(node.value, scope)
            if self._names.get(node.buffer) is scope and not self._may_change(value):
                self._tensors[node.buffer] = lambda _: value
                self.temporaries = [
                    x for x in self.temporaries if not x.tensor.same_as(place.source)
                ]
            else:
                self._store(place, value, scope)
        elif isinstance(node, tirx.Bind):
            self._values[Variable(node.var)] = self._settled(node.value, scope, is_named=True)
        elif isinstance(node, tirx.AllocBuffer):
            self._allocate(node.buffer, scope)
        elif isinstance(node, tirx.AttrStmt) and node.attr_key == "extern_scope":
            self._visit(node.body, scope)
        elif not (isinstance(node, tirx.Evaluate) and isinstance(node.value, tirx.IntImm)):
            what = {"Evaluate": "a call for its effect", "While": "a while loop"}
            kind = type(node).__name__
            raise _refusal(scope, f"has {what.get(kind, f'a statement of the kind {kind}')}")

    def _block(self, realize: SBlockRealize, scope: _Scope) -> None:
        block = realize.block
        is_root = not (scope.loops or block.iter_vars) and block.name_hint in ("root", "loops")
        scope = replace(scope, name=scope.name if is_root else str(block.name_hint))
        scope = _where(scope, self._settled(realize.predicate, scope))
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            self._values[Variable(axis.var)] = self._settled(value, scope)
        for tensor in block.alloc_buffers:
            self._allocate(tensor, scope)
        for match in block.match_buffers:
            corner = [self._settled(span.min, scope) for span in match.source.region]
            whole = functools.partial(self._element, match.source.source, scope=scope)
            self._tensors[match.buffer] = functools.partial(_inside, whole, corner)
        if block.init is not None:
            first = scope
            for axis in (x for x in block.iter_vars if x.iter_type == x.CommReduce):
                first = _where(first, self._value(tirx.EQ(axis.var, axis.dom.min), scope))
            self._visit(block.init, first)
        self._visit(block.body, scope)

    def _loop(self, node: tirx.For, scope: _Scope) -> Loop:
        step = 1 if node.step is None else getattr(node.step, "value", 0)
        if node.kind == tirx.ForKind.THREAD_BINDING or step < 1:
            raise _refusal(scope, f"has the loop '{node.loop_var.name}', which is no plain count")
        start, extent = (self._value(x, scope).astype("int64") for x in (node.min, node.extent))
        if self._may_change(start) or self._may_change(extent):
            raise _refusal(scope, f"changes the bounds of its own loop '{node.loop_var.name}'")
        var, end = tvm.ir.Var(str(node.loop_var.name), "int64"), _end(start, extent)
        value = var
        if step > 1:  # its steps are counted instead
            value, start, end = start + var * step, index(0), (extent + step - 1) // step
        self._values[Variable(node.loop_var)] = value.astype(str(node.loop_var.ty))
        firsts, ends = _forms(start, tirx.Max), _forms(end, tirx.Min)
        if firsts is None or ends is None or not (hull := _hull(firsts, ends, self._ranges)):
            return Loop(str(var.name), var, start, end, (), None)
        self._ranges[Variable(var)] = hull
        own: Linear = {Variable(var): 1}
        bounds = [difference(own, x) for x in firsts] + [difference(x, own, -1) for x in ends]
        return Loop(str(var.name), var, start, end, tuple(bounds), hull)

    def _store(self, place: TensorLoad, value: tirx.Expr, scope: _Scope) -> None:
        name = scope.name or str(place.source.name)
        self.statements.append(
            Statement(name, scope.loops, scope.guards, scope.conditions, place, value)
        )

    def _allocate(self, tensor: Tensor, scope: _Scope) -> None:
        if not _is_fixed(tensor):
            raise _refusal(scope, f"has the tensor '{tensor.name}', whose size is not fixed")
        own = self._new_temporary(str(tensor.name), tensor.shape, str(tensor.dtype), scope)
        self._tensors[tensor] = functools.partial(self._load, own)
        is_integer = "int" in str(tensor.dtype) and all(int(size) == 1 for size in tensor.shape)
        if is_integer and self._stores[tensor] == 1:
            self._names[tensor] = scope

    def _may_change(self, value: tirx.Expr) -> bool:
        return any(load.source in self.written for load in nodes_of(value, TensorLoad))

    def _new_temporary(self, name: str, shape: Iterable[int], dtype: str, scope: _Scope) -> Tensor:
        tensor = tirx.decl_buffer([index(int(size)) for size in shape], dtype, name)
        self.temporaries.append(Temporary(tensor, scope.loops))
        self.written.add(tensor)
        return tensor

    def _settled(self, node: tirx.Expr, scope: _Scope, *, is_named: bool = False) -> tirx.Expr:
        """What has the node's present value from here on, whatever is stored later."""
        value = self._value(node, scope)
        # A float with a name may be dear, and may be used in loops further in.
        if not self._may_change(value) and not (is_named and "float" in str(value.ty)):
            return value
        place = self._new_temporary("value", [1], str(value.ty), scope)[index(0)]
        self._store(place, value, scope)
        return place

    def _value(self, node: tirx.Expr, scope: _Scope) -> tirx.Expr:
        def load(own: TensorLoad) -> TensorLoad:
            return self._element(own.source, own.indices, scope)

        def call(own: tvm.ir.Call) -> tvm.ir.Call:
            name = getattr(own.op, "name", "another function")
            effect = own.op.get_attr("TCallEffectKind") if isinstance(own.op, tvm.ir.Op) else None
            takes_address = any(mark in name for mark in ("address", "access_ptr", "buffer_data"))
            if effect is None or int(effect) not in _PURE_EFFECTS or takes_address:
                raise _refusal(scope, f"calls {name}, whose effects are not known")
            return own

        def variable(own: tvm.ir.Var) -> tirx.Expr:
            return self._values.get(Variable(own), own)

        if "x" in str(node.ty) or nodes_of(node, (tirx.Ramp, tirx.Broadcast)):
            raise _refusal(scope, "has vectors already")
        rules = [(TensorLoad, load), (tvm.ir.Call, call), (tvm.ir.Var, variable)]
        return tvm_ffi.structural_map(node, rules)

    def _load(self, tensor: Tensor, indices: Sequence[tirx.Expr]) -> TensorLoad:
        """A cast or a quotient would hide that the lanes of a vector are neighbours."""
        plain = (
            at.astype("int64")
            if (form := linear(at)) is None
            else expression(without_needless_quotients(form, self._ranges))
            for at in indices
        )
        return tensor[tuple(plain)]

    def _element(self, tensor: Tensor, indices: Sequence[tirx.Expr], scope: _Scope) -> TensorLoad:
        if tensor not in self._tensors:
            raise _refusal(scope, f"has the tensor '{tensor.name}', which is a view of another")
        return self._tensors[tensor](indices)


def _inside(
    whole: Callable[[Sequence[tirx.Expr]], TensorLoad],
    corner: Sequence[tirx.Expr],
    indices: Sequence[tirx.Expr],
) -> TensorLoad:
    offsets = [index(0)] * (len(corner) - len(indices)) + list(indices)
    return whole(
        [a.astype("int64") + b.astype("int64") for a, b in zip(corner, offsets, strict=True)]
    )


def _where(scope: _Scope, condition: tirx.Expr) -> _Scope:
    if isinstance(condition, tirx.And):
        return _where(_where(scope, condition.a), condition.b)
    if (forms := inequalities_of(condition)) is None:
        return replace(scope, conditions=(*scope.conditions, condition))
    return replace(scope, guards=(*scope.guards, *forms))


def _end(start: tirx.Expr, extent: tirx.Expr) -> tirx.Expr:
    """TVMScript makes ``b - a`` of ``range(a, b)``, which hides a minimum in ``b``."""
    own = _uncast(extent)
    if isinstance(own, tirx.Sub) and tvm_ffi.structural_equal(own.b, _uncast(start)):
        return own.a.astype("int64")
    return start + extent


def _forms(bound: tirx.Expr, kind: type[tirx.Min | tirx.Max]) -> list[Linear] | None:
    """The forms of which it is the maximum, or the minimum."""
    if isinstance(own := _uncast(bound), kind):
        a, b = _forms(own.a, kind), _forms(own.b, kind)
        return None if a is None or b is None else a + b
    return None if (form := linear(bound)) is None else [form]


def _hull(
    firsts: list[Linear], ends: list[Linear], ranges: dict[Hashable, Range | None]
) -> Range | None:
    lows, highs = ([range_of(form, ranges) for form in forms] for forms in (firsts, ends))
    if None in lows or None in highs:
        return None
    return max(x[0] for x in filter(None, lows)), min(x[1] for x in filter(None, highs)) - 1


def _uncast(value: tirx.Expr) -> tirx.Expr:
    is_widened = isinstance(value, tirx.Cast) and str(value.value.ty) == "int32"
    return value.value if is_widened else value


def _is_fixed(tensor: Tensor) -> bool:
    return all(isinstance(size, tirx.IntImm) for size in tensor.shape)


def _refusal(scope: _Scope, what: str) -> Unanalysable:
    return Unanalysable(f"its block '{scope.name}' {what}" if scope.name else f"it {what}")
