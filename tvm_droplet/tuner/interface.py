"""The functions that a workload's library has, and the references that they must match."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.build import as_workload
from ..compiler.chunks import instance_sizes
from ..compiler.lowering import signature_of
from ..compiler.variants import Lowered
from ..frontend.kernel import RangedKernel
from ..frontend.sized_checks import stretched
from ..runtime.dimensions import Sizes, format_sizes
from ..runtime.metadata import Signature
from ..runtime.tensors import Arrays, TensorSpec, require_known_names
from ..shapes.ranges import awkward_sizes, ends
from ..verify.inputs import Given, check_given
from ..verify.parameters import parameters_of
from ..verify.reference import Reference, References
from ..verify.unscheduled import UnscheduledKernel
from .examples import completed, sized_like
from .workload import Workload


def interface_of(workload: Workload, given: Arrays) -> tuple[list[Signature], References]:
    if model := workload.model:
        check_given(sized_like(signature_of(model), given), given)
        # The first example is the ordinary reference, and a narrowed model has its own.
        feeds = [given] if model.exact else [given, *workload.examples[1:]]
        return [signature_of(model)], lambda: [_model_references(model, feeds)]
    if ranged := workload.kernels:
        given = {**workload.checked_on, **given}
        require_known_names(given, [name for kernel in ranged.values() for name in kernel.shapes])
        pairs = zip(ranged.items(), symbols_of(ranged), strict=True)
        parts = [_ranged_interface(name, symbol, x, given) for (name, x), symbol in pairs]
        return [signature for signature, _ in parts], lambda: (checks() for _, checks in parts)
    tasks, given = workload.tasks, {**workload.inputs, **given}
    check_given([p for task in tasks for p in parameters_of(task.func)], given)
    kernels = {task.name: UnscheduledKernel(task.mod) for task in tasks}
    signatures = [
        _signature(name, symbol, kernels[name], given)
        for name, symbol in zip(kernels, symbols_of(kernels), strict=True)
    ]
    return signatures, lambda: ([_kernel_reference(kernels[s.name], s, given)] for s in signatures)


def _ranged_interface(
    name: str, symbol: str, kernel: RangedKernel, given: Arrays
) -> tuple[Signature, Callable[[], Iterator[Reference]]]:
    dimensions = kernel.dimensions

    def instance(sizes: Sizes) -> tuple[UnscheduledKernel, Arrays]:
        unscheduled = UnscheduledKernel(as_workload(kernel.at(sizes)))
        return unscheduled, stretched(given, unscheduled.parameters)

    usual = _signature(name, symbol, *instance({x.name: x.usual for x in dimensions}))
    inputs, outputs = (
        tuple(replace(spec, shape=kernel.shapes[spec.name]) for spec in side)
        for side in (usual.inputs, usual.outputs)
    )
    signature = replace(usual, inputs=inputs, outputs=outputs, dimensions=dimensions)

    def references() -> Iterator[Reference]:
        for sizes in [*ends(dimensions), *instance_sizes(kernel), *awkward_sizes(dimensions, 0)]:
            if all(sizes[x.name] in x.sizes for x in dimensions):
                unscheduled, arrays = instance(sizes)
                reference = _kernel_reference(unscheduled, signature.at(sizes), arrays)
                yield replace(reference, case=format_sizes(sizes))

    return signature, references


def _model_references(model: Lowered, feeds: Sequence[Arrays]) -> Iterator[Reference]:
    for given in filter(None, feeds):
        yield model.reference_for(completed(model, given))
    yield from model.references()


def _kernel_reference(kernel: UnscheduledKernel, signature: Signature, given: Given) -> Reference:
    """A loaded kernel starts from zeros in the outputs that are not inputs too."""
    fresh = [spec for spec in signature.outputs if spec.name not in signature.updated]
    return kernel.reference({**given, **{s.name: np.zeros(s.fixed_shape, s.dtype) for s in fresh}})


def _signature(name: str, symbol: str, kernel: UnscheduledKernel, given: Given) -> Signature:
    specs = [TensorSpec(p.name, p.shape, p.dtype) for p in kernel.parameters]
    written = [position for position, p in enumerate(kernel.parameters) if p.is_output]
    updated = kernel.updated_in_place(given)
    inputs = tuple(s for i, s in enumerate(specs) if i not in written or s.name in updated)
    return Signature(name, symbol, inputs, tuple(specs[i] for i in written), written)


def symbols_of(names: Iterable[str]) -> list[str]:
    """Distinct C identifiers. A name that is one already keeps it."""
    plain = {name: re.sub(r"\W", "_", name, flags=re.ASCII) for name in names}
    symbols = {name: name for name, symbol in plain.items() if symbol == name}
    for name, stem in plain.items():
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        if name not in symbols:
            symbols[name] = next(option for option in options if option not in symbols.values())
    return [symbols[name] for name in plain]
