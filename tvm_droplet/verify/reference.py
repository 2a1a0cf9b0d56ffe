"""Inputs, and the outputs that a kernel or a model has to give for them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import InputError
from ..runtime.tensors import Arrays, TensorSpec
from .agreement import Tolerance, excess_error, mismatch
from .inputs import Given, Integers, draw_inputs, model_integers
from .probes import Probe, inputs_for

#: Computes a kernel's or a model's outputs.
Run = Callable[[Arrays], list[np.ndarray]]
#: The same in higher precision, if that can be had.
RunExactly = Callable[[Arrays], list[np.ndarray] | None]
#: Makes the references of each function in a library. They are too large to keep.
References = Callable[[], Iterable[Iterable["Reference"]]]


@dataclass(frozen=True, eq=False)
class Reference:
    inputs: Arrays
    outputs: Sequence[np.ndarray]
    output_names: Sequence[str]
    tolerance: Tolerance
    #: What is special about the inputs, as in "large values".
    case: str = ""
    #: For types so narrow that only the reference's own error can set the limit.
    exact_outputs: Sequence[np.ndarray] | None = None
    #: It is slow, and so is asked only about outputs that exceed the tolerance.
    run_exactly: RunExactly | None = None
    #: Whether a failure may be put down to rounding, if every node alone is right.
    is_excusable: bool = True

    def mismatch(self, outputs: Sequence[np.ndarray]) -> str | None:
        """Describe the first of these outputs that is wrong, if any is."""
        if len(outputs) != len(self.outputs):
            return f"there are {len(outputs)} outputs instead of {len(self.outputs)}"
        fault = self._first_fault(outputs, self.exact_outputs)
        if fault and self.run_exactly and (exact := self.run_exactly(self.inputs)):
            fault = self._first_fault(outputs, exact)
        return f"with {self.case}, {fault}" if fault and self.case else fault

    def _first_fault(
        self, outputs: Sequence[np.ndarray], exact: Sequence[np.ndarray] | None
    ) -> str | None:
        for i, (actual, expected) in enumerate(zip(outputs, self.outputs, strict=True)):
            if exact:
                fault = excess_error(actual, expected, exact[i], self.tolerance)
            else:
                fault = mismatch(actual, expected, self.tolerance)
            if fault:
                return f"output {self.output_names[i]!r} {fault}"
        return None


def compute_reference(
    run: Run,
    specs: Sequence[TensorSpec],
    given: Given,
    output_names: Sequence[str],
    tolerance: Tolerance,
    integers: Integers = model_integers,
    seed: int = 0,
) -> Reference:
    """Complete the `given` inputs with seeded ones, and see what `run` makes of them."""
    inputs, outputs = draw_inputs(specs, given, integers, seed=seed), None
    with contextlib.suppress(InputError):
        outputs = run(inputs)
    if outputs is None or not _are_finite(outputs):
        # Divisions by zero, and roots of negative numbers, would leave little to compare.
        inputs = draw_inputs(specs, given, integers, seed=seed, positive=True)
        try:
            outputs = run(inputs)
        except InputError as error:
            if all(spec.name in given or i in given for i, spec in enumerate(specs)):
                raise
            advice = "the check drew inputs at random, so give valid ones with --inputs"
            raise InputError(f"{error}; {advice}") from None
    names = output_names or [f"output{index}" for index in range(len(outputs))]
    case = "" if _are_finite(inputs.values()) else "the NaN or infinity in the given inputs"
    return Reference(inputs, outputs, names, tolerance, case)


def probe_references(
    run: Run, specs: Sequence[TensorSpec], ordinary: Reference, probes: Iterable[Probe], seed: int
) -> Iterator[Reference]:
    """One at a time, for they may be large. Inputs that are not valid for the model are left out.

    That is so where `run` refuses them, or makes NaN of numbers: whether that survives a maximum
    or a comparison is up to each implementation.
    """
    for probe in probes:
        for inputs in inputs_for(probe, specs, seed):
            try:
                outputs = run(inputs)
            except InputError:
                continue
            if not any(np.isnan(array).any() for array in outputs):
                yield replace(ordinary, inputs=inputs, outputs=outputs, case=probe.name)
                break


def _are_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
