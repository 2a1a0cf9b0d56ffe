"""What an exported program takes for granted about the sizes of its inputs."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from ...errors import InputError
from ...runtime.dimensions import Formula

#: By the name of a node or a function in Python's source, for whole arrays of sizes.
OPERATORS: dict[str, Callable[..., object]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mult": np.multiply, "Div": np.true_divide},
    **{"FloorDiv": np.floor_divide, "Mod": np.mod, "Pow": np.float_power, "USub": np.negative},
    **{"Eq": np.equal, "NotEq": np.not_equal, "Lt": np.less, "LtE": np.less_equal},
    **{"Gt": np.greater, "GtE": np.greater_equal, "IfExp": np.where},
    **{"And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not},
    **{"BitAnd": np.bitwise_and, "BitOr": np.bitwise_or, "BitXor": np.bitwise_xor},
    **{"min": np.minimum, "max": np.maximum, "sym_min": np.minimum, "sym_max": np.maximum},
    **{"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "int": np.trunc, "round": np.round},
    **{"float": np.float64, "sym_float": np.float64, "abs": np.abs, "log2": np.log2},
    **{"sqrt": np.sqrt, "_sym_sqrt": np.sqrt},
}
#: The exporter takes a size that varies to be at least this, without a guard.
LEAST_GENERAL_SIZE = 2

_SIZE_IN_A_GUARD = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_LAYOUT_IN_A_GUARD = re.compile(r"\.(stride|storage_offset)\(")  # a library's inputs are dense


class Condition(NamedTuple):
    text: str
    formula: Formula  # of `OPERATORS`, and of sizes by their `size_name`


def size_name(input_name: str, axis: int) -> str:
    return f"{input_name}.shape[{axis}]"


def expression_of(size: object) -> sympy.Expr | int:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat) else size


def user_inputs(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    specs = program.graph_signature.input_specs
    nodes = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node for node, spec in nodes if spec.kind == InputKind.USER_INPUT]


class ProgramSizes:
    """`names` are ours for the program's inputs, in its order."""

    def __init__(self, program: torch.export.ExportedProgram, names: Sequence[str]) -> None:
        self.program, self._names = program, names
        self._values = [node.meta["val"] for node in user_inputs(program)]
        #: For each tensor among the inputs, numbers and expressions of the exporter's symbols.
        self.shapes = {
            name: list(map(expression_of, value.shape))
            for name, value in zip(names, self._values, strict=True)
            if isinstance(value, torch.Tensor)
        }
        # Python's parser gets an identifier for each size, since an input's name may be any text.
        axes = [(name, axis) for name, shape in self.shapes.items() for axis in range(len(shape))]
        self._identifiers = {size_name(*at): f"size_{n}_" for n, at in enumerate(axes)}
        self._symbols: dict[sympy.Symbol, sympy.Expr] = {}
        for size, expression in sorted(self._open_sizes(), key=lambda pair: not pair[1].is_Symbol):
            if len(unknown := expression.free_symbols - self._symbols.keys()) == 1:
                (symbol,) = unknown  # it may only show as a multiple, as in ``8 * Dim("blocks")``
                if solutions := sympy.solve(expression.xreplace(self._symbols) - size, symbol):
                    self._symbols[symbol] = sympy.floor(solutions[0])

    def conditions(self) -> list[Condition]:
        """Its guards, the limits and relations of its dimensions, and its assertions on them."""
        guards = self.program._guards_code  # noqa: SLF001 (PyTorch has no public way to them)
        sources = (self._with_identifiers(x) for x in guards if not _LAYOUT_IN_A_GUARD.search(x))
        found = [self._parsed(source) for source in sources]
        for name, shape in self.shapes.items():
            fixed = {size_name(name, i): n for i, n in enumerate(shape) if isinstance(n, int)}
            found += [Condition(f"{size} == {n}", ("Eq", size, n)) for size, n in fixed.items()]
        for size, expression in self._open_sizes():
            relations = [sympy.Eq(size, expression.xreplace(self._symbols))]
            if limits := self.program.range_constraints.get(expression):
                # PyTorch itself runs a program on smaller sizes than the least general one.
                relations.append(limits.lower <= LEAST_GENERAL_SIZE or size >= limits.lower)
                relations.append(not limits.upper.is_Integer or size <= limits.upper)
            found += filter(None, map(self.condition_of, relations))
        for node in self.program.graph.nodes:
            if node.target is torch.ops.aten._assert_scalar.default:  # noqa: SLF001
                claim = getattr(node.args[0], "meta", {}).get("val")
                if isinstance(claim, torch.SymBool):
                    found += filter(None, [self.condition_of(claim.node.expr)])
        return list(dict.fromkeys(found))

    def later_conditions(self) -> list[Condition]:
        """Also those that PyTorch has added since the export, as it rewrote operators for ONNX."""
        tensors = (value for value in self._values if isinstance(value, torch.Tensor))
        guards = next(tensors).fake_mode.shape_env.guards
        return list(filter(None, (self.condition_of(guard.expr) for guard in guards)))

    def positive_quotients(self) -> list[Condition]:
        """That each ``//`` of sizes is of positive ones, where truncating gives the same."""
        nodes = (node for node in self.program.graph.nodes if node.target is operator.floordiv)
        operands = (getattr(x, "meta", {}).get("val", x) for node in nodes for x in node.args)
        return list(filter(None, (self.condition_of(expression_of(x) >= 0) for x in operands)))

    def condition_of(self, relation: sympy.Basic | bool) -> Condition | None:
        """`None` if it always holds, or is about values and not about the inputs' sizes."""
        relation = self.in_sizes(relation)
        names = {symbol.name for symbol in relation.free_symbols}
        if relation is sympy.true or not names <= set(self._identifiers.values()):
            return None
        return self._parsed(PythonPrinter().doprint(relation))

    def in_sizes(self, expression: sympy.Basic | int) -> sympy.Basic:
        return sympy.sympify(expression).xreplace(self._symbols)

    def _open_sizes(self) -> Iterator[tuple[sympy.Symbol, sympy.Expr]]:
        for name, shape in self.shapes.items():
            for axis, size in enumerate(shape):
                if isinstance(size, sympy.Expr):
                    yield sympy.Symbol(self._identifiers[size_name(name, axis)], integer=True), size

    def _with_identifiers(self, guard: str) -> str:
        """A guard has the path to a size from forward()'s parameters: ``L['x'][0].size()[1]``."""

        def identifier(found: re.Match[str]) -> str:
            keys = _keys_in(found[1])
            for path in keys, keys[1:]:  # the first may be the name of ``**kwargs``
                if name := self._paths.get("_".join(path)):
                    return self._identifiers[size_name(name, int(found[2]))]
            return found[0]

        return _SIZE_IN_A_GUARD.sub(identifier, guard)

    @functools.cached_property
    def _paths(self) -> dict[str, str]:
        """Our names, by the keys that lead to each input. The second of ``*args`` is ``args_1``."""
        args, kwargs = self.program.example_inputs
        parameters = self.program.module_call_graph[0].signature.forward_arg_names
        by_parameter = dict(zip(parameters or (), args, strict=False)) | kwargs
        leaves = pytree.tree_leaves_with_path(by_parameter)
        paths = ("_".join(_keys_in(pytree.keystr(path))) for path, _ in leaves)
        by_position = {f"flat_args_{n}": name for n, name in enumerate(self._names)}
        return by_position | dict(zip(paths, self._names, strict=False))

    def _parsed(self, source: str) -> Condition:
        names = {identifier: name for name, identifier in self._identifiers.items()}
        tree = ast.parse(source, mode="eval").body
        text = re.sub(r"size_\d+_", lambda found: names[found[0]], ast.unparse(tree))
        try:
            return Condition(text, _formula_of(tree, names))
        except KeyError:
            raise InputError(
                f"the export holds only where {text}, which cannot be checked over a range: "
                "give those dimensions fixed sizes"
            ) from None


def _keys_in(path: str) -> list[str]:
    return re.findall(r"\w+", path)


def _formula_of(node: ast.expr, names: dict[str, str]) -> Formula:
    """It raises `KeyError` for what it does not know.

    Beyond the formula of a size, it may have floats, and operators with one or three operands.
    """
    if isinstance(node, ast.Constant):
        return cast(Formula, node.value)
    if isinstance(node, ast.Name):
        return names[node.id]
    name, operands = _operation_of(node)
    if name not in OPERATORS:
        raise KeyError(name)
    formulas = [_formula_of(operand, names) for operand in operands]
    if len(formulas) == 1 or name == "IfExp":
        return cast(Formula, (name, *formulas))
    return functools.reduce(lambda a, b: (name, a, b), formulas)


def _operation_of(node: ast.expr) -> tuple[str, list[ast.expr]]:
    if isinstance(node, ast.BinOp):
        return type(node.op).__name__, [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return type(node.op).__name__, [node.operand]
    if isinstance(node, ast.BoolOp):
        return type(node.op).__name__, node.values
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        return type(node.ops[0]).__name__, [node.left, *node.comparators]
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2], node.args
    if isinstance(node, ast.IfExp):
        return "IfExp", [node.test, node.body, node.orelse]
    raise KeyError(type(node).__name__)
