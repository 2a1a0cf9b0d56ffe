"""Reach the branches that no drawn input would take, by making each condition an input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from ...errors import InputError
from ...runtime.tensors import Specs, TensorSpec
from ...verify.probes import Probe
from ...verify.probing import Probing
from ...verify.reference import Reference, Run, compute_reference
from ..model import Imported, Ranges
from .graphs import describe, nodes_in, subgraphs_of
from .importer import import_model
from .inputs import value_info
from .nudging import nudged_runs
from .precision import ExactRun
from .sessions import open_reference, reference_outputs
from .weights import embedded


@dataclass(frozen=True)
class _Branch:
    label: str
    conditions: dict[str, bool]  # its own, and those of the branches around it


def switchable(
    proto: onnx.ModelProto,
    specs: Specs,
    whole: Reference,
    probes: Sequence[Probe],
    seed: int,
    *,
    has_users_inputs: bool,
) -> tuple[Imported | None, tuple[str, ...]]:
    """A model whose references take every branch that can be taken, and what the others are."""
    if all(node.op_type != "If" for node in nodes_in(proto.graph)):
        return None, ()
    proto = embedded(proto)
    branches = list(_replace_conditions(proto.graph, {}, []))
    names = dict.fromkeys(name for branch in branches for name in branch.conditions)
    switches = tuple(TensorSpec(name, (), "bool") for name in names)
    proto.graph.input.extend(map(value_info, switches))
    run, firsts = open_reference(proto), []
    pending = sorted(branches, key=lambda branch: -len(branch.conditions))
    taken: list[_Branch] = []
    unchecked: list[str] = []
    for branch in pending:
        if any(branch.conditions.items() <= other.conditions.items() for other in taken):
            continue
        if first := _reference_in(branch, run, (*specs, *switches), whole, seed):
            taken.append(branch)
            exact, nudged = ExactRun(proto, first), partial(nudged_runs, proto)
            firsts.append(replace(first, run_exactly=exact, run_nudged=nudged))
        elif has_users_inputs:  # it may be one that always fails, as an assertion's does
            unchecked.append(f"{branch.label}, which runs on none of the inputs")
        else:
            raise InputError(
                f"{branch.label} cannot be checked, for it runs on no drawn inputs: "
                "give some that suit it with --inputs"
            )
    if not firsts:
        return None, tuple(unchecked)

    def probing(first: Reference) -> Probing:
        fixed = {name: first.inputs[name] for name in names}
        return Probing(partial(open_reference, proto), specs, probes, seed, fixed)

    probings = list(map(probing, firsts))

    def all_references(ordinary: Reference) -> Iterator[Reference]:
        for first, harder in zip(firsts, probings, strict=True):
            first = replace(first, tolerance=ordinary.tolerance)
            yield first
            yield from harder(first)

    mod, inputs, dimensions, _ = import_model(proto, (*specs, *switches))
    ranges = Ranges(dimensions, inputs, lambda _: ()) if dimensions else None
    again = partial(reference_outputs, proto)
    model = Imported(
        "main", mod, (*specs, *switches), again, firsts[0], all_references, ranges=ranges
    )
    return model, tuple(unchecked)


def _reference_in(
    branch: _Branch, run: Run, specs: Specs, whole: Reference, seed: int
) -> Reference | None:
    """The other conditions are all false, or else all true."""
    switches = [spec.name for spec in specs if spec.name not in whole.inputs]
    for others in (False, True):
        forced = {name: np.array(branch.conditions.get(name, others)) for name in switches}
        for given in ({**whole.inputs, **forced}, forced):
            try:
                found = compute_reference(
                    run, specs, given, whole.output_names, whole.tolerance, seed=seed
                )
            except InputError:
                continue
            return replace(found, case=f"{branch.label} taken")
    return None


def _replace_conditions(
    graph: onnx.GraphProto, outer: dict[str, bool], names: list[str]
) -> Iterator[_Branch]:
    for node in graph.node:
        if node.op_type == "If":
            node.input[0] = name = f"tvm_droplet_condition_{len(names)}"
            names.append(name)
            for side in node.attribute:
                conditions = {**outer, name: side.name == "then_branch"}
                label = f"the {side.name} of {describe(node.name or node.output[0], 'If')}"
                yield _Branch(label, conditions)
                yield from _replace_conditions(side.g, conditions, names)
        else:
            for body in subgraphs_of(node):
                yield from _replace_conditions(body, outer, names)
