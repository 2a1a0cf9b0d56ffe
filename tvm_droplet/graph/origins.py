"""Which node of the user's model a value comes from.

It is carried in the variable's name, for passes such as ``ConvertToDataflow`` make new variables
that keep nothing else, not even a span. Only `name_for` and `origin_of` know the spelling.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

import tvm
import tvm_ffi
from tvm import relax

from ..loops.loop_nest import nodes_of

# A variable's name reaches generated code, so the user's text is in hexadecimal.
_MARK = "node_"
_AND = "\x1f"  # ASCII's separator, between the nodes of one origin
#: The nodes that each node reads, in the model's order.
Ancestry = Mapping[str, list[str]]


def origin_of(variable: relax.Var) -> str:
    """It is empty for a variable that a pass has added."""
    found = re.fullmatch(rf"{_MARK}((?:[0-9a-f]{{2}})*)", variable.name)
    return bytes.fromhex(found[1]).decode(errors="replace") if found else ""


def name_for(origins: Iterable[str]) -> str:
    """Of a variable that stands for the results of several nodes."""
    return _MARK + _AND.join(map(str, origins)).encode().hex()


def nodes_in_origin(origin: str) -> list[str]:
    return origin.split(_AND)


def bindings_of(func: relax.Function) -> list[relax.Binding]:
    return [binding for block in func.body.blocks for binding in block.bindings]


def graphs_of(mod: tvm.IRModule) -> Iterator[tuple[tvm.ir.GlobalVar, relax.Function]]:
    """The functions that are no fused kernels."""
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and not func.attrs.get("Primitive"):
            yield name, func


def with_origins(mod: tvm.IRModule, origins: Mapping[relax.Expr, str]) -> tvm.IRModule:
    """`origins` has variables, or the values that they are bound to."""
    mod = mod.clone()
    for name, func in list(graphs_of(mod)):
        renamed = {
            b.var: type(b.var)(name_for([origin]), b.var.ty)
            for b in bindings_of(func)
            if (origin := origins.get(b.var) or origins.get(b.value))
        }
        rule = relax.Var, lambda old, renamed=renamed: renamed.get(old, old)
        mod[name] = tvm_ffi.structural_map(func, rule)
    return mod


def with_plain_inputs(mod: tvm.IRModule) -> tvm.IRModule:
    """With a prefix for the names of the inputs of ``main``.

    Those are the user's, and could otherwise pass for an origin, or for a tensor of the compiler's.
    """
    mod, main = mod.clone(), mod["main"]
    renamed = {old: relax.Var(f"input_{old.name}", old.ty) for old in main.params}
    mod["main"] = tvm_ffi.structural_map(main, (relax.Var, lambda old: renamed.get(old, old)))
    return mod


def origins_in(mod: tvm.IRModule) -> dict[relax.Var, str]:
    """Of every variable. One that a pass has added counts as a part of its first reader."""
    origins: dict[relax.Var, str] = {}
    for _, func in graphs_of(mod):
        for binding in reversed(bindings_of(func)):
            origin = origin_of(binding.var) or origins.get(binding.var, "")
            origins |= dict.fromkeys([binding.var, *nodes_of(binding.value, relax.Var)], origin)
    return origins


def ancestry_of(mod: tvm.IRModule) -> Ancestry:
    origins, ancestry = origins_in(mod), dict[str, list[str]]()
    for _, func in graphs_of(mod):
        bound = {binding.var for binding in bindings_of(func)}
        for binding in bindings_of(func):
            read = (origins[x] for x in nodes_of(binding.value, relax.Var) if x in bound)
            ancestry.setdefault(origins[binding.var], []).extend(read)
    return ancestry
