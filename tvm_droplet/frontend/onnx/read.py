"""An ONNX file as a model. ONNX Runtime, on the original graph, is the reference."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from ...errors import InputError
from ...graph.relax_graph import WEIGHT_TYPES
from ...runtime.metadata import Signature
from ...runtime.tensors import Arrays, Specs
from ...shapes.ranges import sizes_that_turn
from ...shapes.settling import Shapes, Typical
from ...verify.agreement import QUANTISED, Tolerance
from ...verify.inputs import draw_inputs
from ...verify.probing import Probing
from ...verify.reference import Reference, Run, compute_reference
from ..model import Imported, Ranges, outputs_of
from ..sized_checks import SizedChecks, at_usual_sizes
from .advice import with_advice
from .blame import single_nodes
from .branches import switchable
from .by_layer import by_layer
from .carrying import carrying_of, require_carried
from .cutting import WHOLE, Part, cut
from .decoder import roles_in
from .decoder_sizes import decoder_sizes
from .file import load_onnx
from .graphs import operators_in
from .importer import import_model
from .inputs import dtype_of, inputs_of
from .normalise import normalised
from .nudging import LEAST_OPSET, nudged_runs
from .operators import QUANTISING
from .precision import ExactRun
from .probes import probes_for, sizes_among_inputs
from .refusal import Refusal
from .rounding_products import UnroundedRun, rounds_activations
from .saturation import with_unsigned_weights
from .sessions import (
    Source,
    open_reference,
    open_session,
    opset_of,
    reference_outputs,
    run_session,
    within_reach,
)
from .weights import set_aside

logger = logging.getLogger(__name__)


def read_onnx(
    source: Path | onnx.ModelProto,
    shapes: Shapes,
    given: Arrays,
    seed: int = 0,
    part: Part = WHOLE,
    judge: Run | None = None,
    typical: Typical | None = None,
    state: Mapping[str, str] | None = None,
) -> Imported:
    """`judge` gives the right outputs in place of ONNX Runtime. `state` has pairs to carry."""
    part = part._replace(fed=(*shapes, *given))
    proto, original, ignored = _open(source, part)
    name = source.stem if isinstance(source, Path) else proto.graph.name or "model"
    shapes = {key: shape for key, shape in shapes.items() if key not in ignored}
    given = {key: array for key, array in given.items() if key not in ignored}
    operators, roles = operators_in(proto), roles_in(proto.graph, state or {})
    packs, rounds = "MatMulNBits" in operators, rounds_activations(proto)

    def open_run() -> Run:
        return judge or open_reference(original, packs=packs)

    path = source if isinstance(source, Path) else None
    shapes, typical = decoder_sizes(
        proto.graph, roles, shapes, given, typical or {}, path, open_run
    )
    declared, dimensions = inputs_of(proto.graph, shapes, given, typical)
    names = _output_names(proto.graph)
    computed = {name for node in proto.graph.node for name in node.output}
    is_quantised = bool(operators & QUANTISING)
    kinds, sizes_given = probes_for(proto.graph), sizes_among_inputs(proto.graph)
    run = judge or partial(reference_outputs, original, packs=packs)
    tolerance = QUANTISED if is_quantised else Tolerance()
    stored = {tensor.data_type for tensor in proto.graph.initializer}
    weight_types = sorted(helper.tensor_dtype_to_np_dtype(kind).name for kind in stored)
    folding = normalised(proto, declared)
    del proto  # a copy of the weights
    with folding as folded:
        try:
            mod, general, dimensions, conditions = import_model(
                folded, declared, dimensions, given, roles.caches
            )
        except Refusal as refusal:
            raise with_advice(refusal, folded.graph, computed) from None
        specs, given = at_usual_sizes(general, dimensions, given)
        reference = compute_reference(run, specs, given, names, tolerance, seed=seed)
        unrounded = UnroundedRun(lambda: _open(original)[0]) if rounds else None
        reference = replace(
            reference,
            run_exactly=unrounded or ExactRun(original, reference),
            run_nudged=partial(_nudged, original, specs),
        )
        with contextlib.ExitStack() as stack:
            if dimensions and (is_quantised or "If" in operators):  # these checks take one size
                folded = stack.enter_context(normalised(_open(original)[0], specs))
            branches, unchecked = switchable(
                folded, specs, reference, kinds, seed, has_users_inputs=bool(given)
            )
            layers = by_layer(folded, specs, reference) if is_quantised else None

    named = zip(outputs_of(mod, dimensions), names, strict=True)
    outputs = (replace(spec, name=own) for spec, own in named)
    signature = Signature(name, "main", general, tuple(outputs), dimensions=dimensions)
    carrying = carrying_of(
        signature, roles, conditions, reference, open_run, unrounded, given, seed
    )
    require_carried(state or {}, signature, carrying)
    # A cache holds the model's own results. With other values every softmax would be on an edge.
    fixed = sizes_given.union(roles.caches if carrying else ())
    probing = Probing(open_run, specs, kinds, seed, {x: reference.inputs[x] for x in fixed})
    turning = filter(None, (sizes_that_turn(x, dimensions) for x in conditions))
    other_branches = list({str(sizes): sizes for sizes in turning}.values())

    def probes(ordinary: Reference) -> Iterator[Reference]:
        if judge and given:
            yield from _beside_the_example(judge, specs, ordinary, seed)
        yield from probing(ordinary)
        for sizes in other_branches:
            yield from checks.probed(ordinary, sizes, kinds)

    def nodes(whole: Reference) -> Iterator[Imported]:
        with normalised(_open(original)[0], specs) as again:
            yield from single_nodes(again, whole)

    def open_peer(threads: int) -> Run:
        as_saved = _open(source, part, exactly=False)[1] if is_quantised else original
        return partial(run_session, open_session(as_saved, threads))

    if is_quantised:
        _warn_if_saturating(open_peer, reference)
    ranges = None
    if dimensions:
        checks = SizedChecks(open_run, general, dimensions, given, seed)
        ranges = Ranges(dimensions, general, checks)
    return Imported(
        name,
        mod.with_attr(WEIGHT_TYPES, weight_types),
        specs,
        run,
        reference,
        probes,
        ranges=ranges,
        unchecked=unchecked,
        open_peer=open_peer,
        carrying=carrying,
        noise=unrounded.noise_at(reference) if unrounded else 0.0,
        nodes=nodes,
        switchable=branches,
        by_layer=layers,
    )


def _nudged(source: Source, specs: Specs, inputs: Arrays) -> Iterator[list[np.ndarray]]:
    with set_aside(_open(source)[0]) as proto:
        if opset_of(proto) >= LEAST_OPSET:  # as it is, for that is what the reference runs
            yield from nudged_runs(proto, inputs)
            return
        with normalised(proto, specs) as upgraded:
            yield from nudged_runs(upgraded, inputs)


def _warn_if_saturating(open_peer: Callable[[int], Run], reference: Reference) -> None:
    with contextlib.suppress(InputError):
        if fault := replace(reference, run_exactly=None).mismatch(open_peer(1)(reference.inputs)):
            logger.warning(
                "with its default settings, ONNX Runtime is itself outside the tolerance on this "
                "model (%s); the library follows the specification's exact arithmetic",
                fault,
            )


def _beside_the_example(
    judge: Run, specs: Specs, ordinary: Reference, seed: int
) -> list[Reference]:
    """An export may be right on its example alone. Unlike a probe, this is never dropped."""
    inputs = draw_inputs(specs, {}, seed=seed)
    with contextlib.suppress(InputError):
        outputs = judge(inputs)
        if all(np.isfinite(array).all() for array in outputs):
            return [replace(ordinary, inputs=inputs, outputs=outputs, run_exactly=None)]
    return []


def _output_names(graph: onnx.GraphProto) -> list[str]:
    for value in graph.output:
        if value.HasField("type"):  # those of a cut have none
            dtype_of(value)
    return [value.name for value in graph.output]


def _open(
    source: Source, part: Part = WHOLE, *, exactly: bool = True
) -> tuple[onnx.ModelProto, Source, set[str]]:
    """The model, the same for ONNX Runtime, and the inputs that have been cut off."""
    whole = load_onnx(source) if isinstance(source, Path) else source
    proto = cut(whole, part)
    proto = within_reach(with_unsigned_weights(proto) if exactly else proto)
    ignored = {v.name for v in whole.graph.input} - {v.name for v in proto.graph.input}
    # Reading the file again when needed spares holding a copy of the weights while tuning.
    is_as_in_file = isinstance(source, Path) and proto is whole
    return proto, source.absolute() if is_as_in_file else proto, ignored
