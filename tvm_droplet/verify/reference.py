"""Inputs, and the outputs that a kernel or a model has to give for them."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..runtime.tensors import Arrays, TensorSpec
from .agreement import (
    Tolerance,
    departure,
    disturbed_parts,
    excess_error,
    mismatch,
    other_type,
)
from .inputs import Given, Integers, draw_inputs, model_integers

#: Computes a kernel's or a model's outputs.
Run = Callable[[Arrays], list[np.ndarray]]
#: The same in higher precision, if that can be had.
RunExactly = Callable[[Arrays], list[np.ndarray] | None]
#: The same as it is, and then several times with other last bits wherever those are not defined.
RunNudged = Callable[[Arrays], Iterator[list[np.ndarray]]]
#: Makes the references of each function in a library. They are too large to keep.
References = Callable[[], Iterable[Iterable["Reference"]]]

_NOISE_MARGIN = 2.0  # a few nudged runs need not hit the worst case


class Kind(enum.Enum):
    ORDINARY = enum.auto()
    OTHER_SIZES = enum.auto()
    PROBE = enum.auto()


class Verdict(NamedTuple):
    fault: str | None = None
    #: A probe on which the outputs differ, but no more than the reference does from itself.
    dropped: str | None = None


class _Part(NamedTuple):
    """Values of one output that are judged together."""

    output: int
    where: np.ndarray | None  # all of them
    tolerance: Tolerance

    def of(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return outputs[self.output] if self.where is None else outputs[self.output][self.where]


@dataclass(frozen=True, eq=False)
class Reference:
    inputs: Arrays
    outputs: Sequence[np.ndarray]
    output_names: Sequence[str]
    tolerance: Tolerance
    #: What is special about the inputs, as in "large values".
    case: str = ""
    kind: Kind = Kind.ORDINARY
    #: For types so narrow that only the reference's own error can set the limit.
    exact_outputs: Sequence[np.ndarray] | None = None
    #: These two are slow, and so are asked only about outputs that exceed the tolerance.
    run_exactly: RunExactly | None = None
    run_nudged: RunNudged | None = None
    #: Where a probe has changed one value of the inputs: the outputs without that change.
    undisturbed: Sequence[np.ndarray] | None = None
    #: At other sizes: the same with other values, in case the model is unstable on these.
    redraw: Callable[[], "Reference | None"] | None = None

    def judge(self, run: Run) -> Verdict:
        """Whether `run` gives the right outputs."""
        verdict = self.verdict(run(self.inputs))
        if verdict.dropped and self.redraw and (other := self.redraw()):
            return other.verdict(run(other.inputs))
        return verdict

    def verdict(self, outputs: Sequence[np.ndarray]) -> Verdict:
        if (fault := self.mismatch(outputs)) is None:
            return Verdict()
        if self.kind is not Kind.ORDINARY and self._is_as_unstable(outputs):
            reason = "a change of the last bits moves the model's outputs as far as ours differ"
            return Verdict(dropped=f"the probe with {self.case}, for {reason}")
        return Verdict(fault)

    def mismatch(self, outputs: Sequence[np.ndarray]) -> str | None:
        """Describe the first of these outputs that is wrong, if any is."""
        fault = self._wrong_form(outputs)
        if fault is None:
            fault = self._first_fault(outputs, self.exact_outputs)
            if fault and self.run_exactly and (exact := self.run_exactly(self.inputs)):
                fault = self._first_fault(outputs, exact)
        return f"with {self.case}, {fault}" if fault and self.case else fault

    def _wrong_form(self, outputs: Sequence[np.ndarray]) -> str | None:
        if len(outputs) != len(self.outputs):
            return f"there are {len(outputs)} outputs instead of {len(self.outputs)}"
        for number, pair in enumerate(zip(outputs, self.outputs, strict=True)):
            if fault := other_type(*pair):
                return f"output {self.output_names[number]!r} {fault}"
        return None

    def _first_fault(
        self, outputs: Sequence[np.ndarray], exact: Sequence[np.ndarray] | None
    ) -> str | None:
        for part in self._parts():
            actual, expected = part.of(outputs), part.of(self.outputs)
            if exact:
                fault = excess_error(actual, expected, part.of(exact), part.tolerance)
            else:
                fault = mismatch(actual, expected, part.tolerance)
            if fault:
                return f"output {self.output_names[part.output]!r} {fault}"
        return None

    def _parts(self) -> Iterator[_Part]:
        for number, expected in enumerate(self.outputs):
            if self.undisturbed is None:
                yield _Part(number, None, self.tolerance)
                continue
            for where, own in disturbed_parts(expected, self.undisturbed[number], self.tolerance):
                yield _Part(number, where, own)

    def _is_as_unstable(self, outputs: Sequence[np.ndarray]) -> bool:
        """Whether other last bits move the reference as far as each wrong part is from it."""
        if self.run_nudged is None or self._wrong_form(outputs):
            return False
        wrong = [
            x for x in self._parts() if mismatch(x.of(outputs), x.of(self.outputs), x.tolerance)
        ]

        def departures(moved: Sequence[np.ndarray], start: Sequence[np.ndarray]) -> np.ndarray:
            return np.array([departure(x.of(moved), x.of(start), x.tolerance) for x in wrong])

        ours, runs = departures(outputs, self.outputs), self.run_nudged(self.inputs)
        plain, noise = next(runs, []), np.zeros_like(ours)
        for nudged in runs:
            noise = np.maximum(noise, departures(nudged, plain))
            if np.all(ours <= _NOISE_MARGIN * noise):
                return True
        return False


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


def _are_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
