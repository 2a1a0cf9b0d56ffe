"""Make kernels safe for any values: no index or divisor that comes from data is trusted.

The guards go in after scheduling, so they change neither a task nor its records. A guard that
trips skips its access and sets a flag, and the kernel raises once its loops are done: TVM's thread
pool loses or garbles an error from inside a parallel loop. `gpu_guards` has a GPU's way to raise.
"""

import functools
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import StringImm, TensorLoad
from tvm.s_tir import SBlockRealize

from ..errors import InputError
from ..loops.code import HELD
from ..loops.loop_nest import nodes_of, opaque_block

FAULTS = _BAD_INDEX, _ZERO_DIVISOR = "an index is outside its table", "an integer is divided by 0"
_QUOTIENTS, _REMAINDERS = (tirx.Div, tirx.FloorDiv), (tirx.Mod, tirx.FloorMod)


def guarded(mod: tvm.IRModule) -> tvm.IRModule:
    """For a CPU."""
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            mod[name] = _with_guards(func, name.name_hint)
    return mod


def raising(is_clear: tirx.Expr, fault: str, kernel: str) -> tirx.Stmt:
    message = StringImm(f"with these inputs {fault}, in the kernel {kernel}")
    # In this order, whatever its signature says.
    return tirx.AssertStmt(is_clear, StringImm(InputError.__name__), [message])


def _with_guards(func: tirx.PrimFunc, name: str) -> tirx.PrimFunc:
    flags = tirx.decl_buffer((len(FAULTS),), "int8", "faults")

    def set_flag(fault: str) -> tirx.Expr:
        flag = tirx.address_of(flags[FAULTS.index(fault)])
        address = tirx.call_extern("int64", "memset", flag, 1, tirx.const(1, "int64"))
        return tirx.EQ(address, tirx.const(0, "int64"))

    if (body := Guards(func, set_flag).guarded_body()) is None:
        return func
    clears = [tirx.BufferStore(flags, _byte(0), [i]) for i in range(len(FAULTS))]
    checks = [raising(tirx.EQ(flags[i], _byte(0)), fault, name) for i, fault in enumerate(FAULTS)]
    body = tirx.SeqStmt([tirx.AllocBuffer(flags), *clears, body, *checks])
    if isinstance(func.body, SBlockRealize):  # TVM's passes count on a root block
        body = opaque_block("guarded", body)
    return func.with_body(body)


class Guards:
    def __init__(self, func: tirx.PrimFunc, set_flag: Callable[[str], tirx.Expr]) -> None:
        """`set_flag` gives an expression that notes a fault and is false.

        It cannot be a store, since TIR has those only as statements.
        """
        self._func, self._set_flag = func, set_flag
        self._count = 0
        self._from_data: set[tirx.Var] = set()
        self._unguarded: dict[tirx.Expr, TensorLoad] = {}
        allocations = nodes_of(func.body, tirx.AllocBuffer)
        self._held = {x.buffer for x in allocations if HELD in x.annotations}
        binders = tirx.Bind, tirx.Let, tirx.For, SBlockRealize
        tvm_ffi.structural_walk(func.body, (binders, self._note_binding), order="pre")

    def guarded_body(self) -> tirx.Stmt | None:
        """`None` if nothing needs a guard."""
        rules = [
            (TensorLoad, self._load),
            (tirx.BufferStore, self._store),
            ((*_QUOTIENTS, *_REMAINDERS), self._division),
            (tirx.Select, self._select),
            (tvm.ir.Call, self._address),
        ]
        body = tvm_ffi.structural_map(self._func.body, rules)
        return body if self._count else None

    def _note_binding(self, node: tirx.Stmt | tirx.Let) -> None:
        if isinstance(node, SBlockRealize):
            axes = (axis.var for axis in node.block.iter_vars)
            bindings = list(zip(axes, node.iter_values, strict=True))
        elif isinstance(node, tirx.For):
            bindings = [(node.loop_var, node.min), (node.loop_var, node.extent)]
        else:
            bindings = [(node.var, node.value)]
        self._from_data.update(var for var, value in bindings if self._is_from_data(value))

    def _is_from_data(self, expression: tirx.Expr) -> bool:
        found = nodes_of(expression, (TensorLoad, tvm.ir.Var))
        return any(
            node.source not in self._held
            if isinstance(node, TensorLoad)
            else node in self._from_data
            for node in found
        )

    def _is_inside(self, tensor: tirx.Buffer, indices: Sequence[tirx.Expr]) -> tirx.Expr | None:
        """`None` if no index needs a guard."""
        conditions = [
            tirx.And(index.astype("int64") >= 0, index.astype("int64") < extent)
            for index, extent in zip(indices, tensor.shape, strict=True)
            if index.ty.is_scalar() and self._is_from_data(index)
        ]
        return functools.reduce(tirx.And, conditions) if conditions else None

    def _load(self, load: TensorLoad) -> tirx.Expr:
        if (is_inside := self._is_inside(load.source, load.indices)) is None:
            return load
        safe = tirx.if_then_else(is_inside, load, self._trip(_BAD_INDEX).astype(str(load.ty)))
        self._unguarded[safe] = load
        return safe

    def _store(self, store: tirx.BufferStore) -> tirx.Stmt:
        if (is_inside := self._is_inside(store.buffer, store.indices)) is None:
            return store
        return tirx.IfThenElse(is_inside, store, tirx.Evaluate(self._trip(_BAD_INDEX)))

    def _division(self, node: tirx.Expr) -> tirx.Expr:
        dtype, safe = str(node.ty), node
        if "int" not in dtype or not node.ty.is_scalar():
            return node
        if not self._is_from_data(node.b) and not (
            isinstance(node.b, tirx.IntImm) and node.b.value == -1
        ):
            return node
        zero = tirx.const(0, dtype)
        if not dtype.startswith("u"):  # x86 also traps on the least integer over -1
            by_minus_one = zero - node.a if isinstance(node, _QUOTIENTS) else zero
            safe = tirx.if_then_else(tirx.EQ(node.b, tirx.const(-1, dtype)), by_minus_one, node)
        failed = self._trip(_ZERO_DIVISOR).astype(dtype)
        return tirx.if_then_else(tirx.NE(node.b, zero), safe, failed)

    def _select(self, node: tirx.Select) -> tirx.Expr:
        """It computes both values, and the one that is dropped must not raise."""
        values = [node.true_value, node.false_value]
        may_trip = self._count and nodes_of(values, tvm.ir.Call)
        return tirx.if_then_else(node.condition, *values) if may_trip else node

    def _address(self, call: tvm.ir.Call) -> tirx.Expr:
        """It reads nothing, and takes only a plain load."""
        if getattr(call.op, "name", "") == "tirx.address_of" and call.args[0] in self._unguarded:
            return tirx.address_of(self._unguarded[call.args[0]])
        return call

    def _trip(self, fault: str) -> tirx.Expr:
        self._count += 1
        return self._set_flag(fault)


def _byte(value: int) -> tirx.Expr:
    return tirx.const(value, "int8")
