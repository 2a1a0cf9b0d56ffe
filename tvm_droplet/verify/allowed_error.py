"""The error of a model whose arithmetic is narrower than its file says."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from .inputs import is_float
from .reference import Reference

#: The error of an output that is of no use. Every tolerance is below it.
USELESS = 1.0


def error_of(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """That of the worst output."""
    return max(map(relative_error, outputs, expected), default=0.0)


def relative_error(
    actual: np.ndarray, expected: np.ndarray, like: np.ndarray | None = None
) -> float:
    """The Euclidean norm of their difference, over that of `expected`.

    Integers must be equal, and both must be finite in the same places. The expected values count
    as at least as large as those that they are `like`.
    """
    if not is_float(expected.dtype.name):
        return 0.0 if np.array_equal(actual, expected) else USELESS
    is_finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(actual), is_finite):
        return USELESS
    ours, theirs = (array[is_finite].astype(np.float64) for array in (actual, expected))
    # Not by BLAS, whose threads would spin on while the model is being timed.
    difference, size = (float(np.sqrt(np.square(x).sum())) for x in (ours - theirs, theirs))
    if like is not None and (usual := like[np.isfinite(like)].astype(np.float64)).size:
        size = max(size, float(np.sqrt(np.square(usual).mean() * theirs.size)))
    return difference / max(size, difference) if difference else 0.0


@dataclass(frozen=True, eq=False)
class Within(Reference):
    """It passes any outputs whose relative error is small enough."""

    most_error: float = 0.0
    #: If the inputs are made up: the outputs for real ones. A label may then tip, and a lone
    #: number may happen to be near zero.
    like: Sequence[np.ndarray] | None = None

    @staticmethod
    def of(
        reference: Reference, most_error: float, like: Sequence[np.ndarray] | None = None
    ) -> "Within":
        """The reference's own tolerance comes on top."""
        own = {field.name: getattr(reference, field.name) for field in fields(Reference)}
        most_error += reference.tolerance.relative
        own |= {"run_nudged": None, "redraw": None}
        return Within(**own, most_error=most_error, like=like)

    def mismatch(self, outputs: Sequence[np.ndarray]) -> str | None:
        fault = self._wrong_form(outputs) or self._too_far(outputs)
        return f"with {self.case}, {fault}" if fault and self.case else fault

    def _too_far(self, outputs: Sequence[np.ndarray]) -> str | None:
        for at, (actual, expected) in enumerate(zip(outputs, self.outputs, strict=True)):
            name = self.output_names[at]
            error = relative_error(actual, expected, self.like[at] if self.like else None)
            if not is_float(expected.dtype.name):
                if error and not self.like:
                    return f"output {name!r} differs in {np.sum(actual != expected)} value(s)"
            elif error > self.most_error or error == USELESS:
                return (
                    f"output {name!r} is off by {error:.2g}, and may be by {self.most_error:.2g}; "
                    "tune with such inputs among the examples"
                )
        return None
