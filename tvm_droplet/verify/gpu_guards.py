"""The guards on a GPU, whose threads cannot raise: they set bits, which the host reads back.

A kernel that has guards becomes two functions. The inner one runs it and copies the bits to the
host. The outer one raises, and by then the inner one has freed its scratch memory: TVM frees
nothing in a function that fails. A kernel without guards stays as it is, and waits for nothing.
"""

import tvm
from tvm import tirx

from ..loops.loop_nest import opaque_block
from .guards import FAULTS, Guards, raising

_WORD, _WORD_BYTES = "int32", 4  # what CUDA's atomic operations take


def guarded_on_gpu(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and (inner := _reporting(func)) is not None:
            symbol = f"{name.name_hint}_with_guards"
            mod[symbol] = inner.with_attr("global_symbol", symbol)
            mod[name] = func.with_body(_call_and_raise(symbol, func, name.name_hint))
    return mod


def _reporting(func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """With one more parameter, the host's address for the bits. `None` if it needs no guard."""
    bits = tirx.decl_buffer((1,), _WORD, "faults")

    def set_bit(fault: str) -> tirx.Expr:
        former = tirx.call_extern(_WORD, "atomicOr", tirx.address_of(bits[0]), _bit_of(fault))
        return tirx.LT(former, tirx.const(0, _WORD))

    if (body := Guards(func, set_bit).guarded_body()) is None:
        return None
    on_host = tvm.ir.Var("faults_on_host", "handle")
    thread = tirx.IterVar(None, index := tvm.ir.Var("thread", "int32"), 1, "threadIdx.x")
    clear = tirx.BufferStore(bits, tirx.const(0, _WORD), [0])
    steps = [
        tirx.AllocBuffer(bits),
        tirx.For(index, 0, 1, tirx.ForKind.THREAD_BINDING, clear, thread),
        body,
        # It waits for the device.
        tirx.Evaluate(tirx.call_packed("runtime.TVMTensorCopyToBytes", bits, on_host, _WORD_BYTES)),
    ]
    body = opaque_block("guarded", tirx.SeqStmt(steps))
    return tirx.PrimFunc([*func.params, on_host], body, func.ret_type, func.attrs)


def _call_and_raise(symbol: str, func: tirx.PrimFunc, name: str) -> tirx.Stmt:
    on_host = tirx.decl_buffer((1,), _WORD, "faults_on_host")
    steps = [
        tirx.DeclBuffer(on_host, data=tirx.tvm_stack_alloca("shape", 1)),
        tirx.Evaluate(tirx.call_cpacked(symbol, *func.params, on_host.data)),
    ]
    for fault in FAULTS:
        is_clear = tirx.EQ(on_host[0] & _bit_of(fault), tirx.const(0, _WORD))
        steps.append(raising(is_clear, fault, name))
    return opaque_block("root", tirx.SeqStmt(steps))


def _bit_of(fault: str) -> tirx.Expr:
    return tirx.const(1 << FAULTS.index(fault), _WORD)
