"""Reach the branches that no drawn input would take, by making each condition an input."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from ...errors import InputError
from ...runtime.tensors import Arrays, Specs, TensorSpec
from ...verify.probes import Probe
from ...verify.reference import Reference, Run, compute_reference, probe_references
from ..model import Model
from .graphs import describe, nodes_in, subgraphs_of
from .importer import import_model
from .inputs import value_info
from .precision import ExactRun
from .sessions import open_reference, reference_outputs
from .weights import embedded

logger = logging.getLogger(__name__)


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
) -> Model | None:
    """Its references take every branch. `None` for a model without any."""
    if all(node.op_type != "If" for node in nodes_in(proto.graph)):
        return None
    proto = embedded(proto)
    branches = list(_replace_conditions(proto.graph, {}, []))
    names = dict.fromkeys(name for branch in branches for name in branch.conditions)
    switches = tuple(TensorSpec(name, (), "bool") for name in names)
    proto.graph.input.extend(map(value_info, switches))
    run, firsts = open_reference(proto), []
    pending = sorted(branches, key=lambda branch: -len(branch.conditions))
    taken: list[_Branch] = []
    for branch in pending:
        if any(branch.conditions.items() <= other.conditions.items() for other in taken):
            continue
        if first := _reference_in(branch, run, (*specs, *switches), whole, seed):
            taken.append(branch)
            firsts.append(replace(first, run_exactly=ExactRun(proto, first)))
        elif has_users_inputs:  # it may be one that always fails, as an assertion's does
            logger.warning("%s is not checked: it does not run on these inputs", branch.label)
        else:
            raise InputError(
                f"{branch.label} cannot be checked, for it runs on no drawn inputs: "
                "give some that suit it with --inputs"
            )
    if not firsts:
        return None

    def all_references(ordinary: Reference) -> Iterator[Reference]:
        run = open_reference(proto)
        for first in (replace(first, tolerance=ordinary.tolerance) for first in firsts):
            yield first
            fixed = {name: first.inputs[name] for name in names}
            switched = partial(_with, run, fixed)
            for hard in probe_references(switched, specs, first, probes, seed):
                case = f"{hard.case} and {first.case}"
                yield replace(hard, inputs={**hard.inputs, **fixed}, case=case)

    mod, _ = import_model(proto, (*specs, *switches))
    again = partial(reference_outputs, proto)
    return Model("main", mod, (*specs, *switches), again, firsts[0], all_references)


def _with(run: Run, fixed: Arrays, inputs: Arrays) -> list[np.ndarray]:
    return run({**inputs, **fixed})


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
