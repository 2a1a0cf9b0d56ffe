"""A narrowed model's error and arithmetics, as text."""

from collections import Counter

from ..runtime.metadata import Accuracy
from .units import printable


def error_text(accuracy: Accuracy) -> str:
    where = f"{accuracy.examples} example(s)" if accuracy.examples else "random inputs"
    return f"at most {accuracy.error:.1e} on {where}; the tolerance is {accuracy.tolerance:g}"


def layers_text(accuracy: Accuracy) -> str:
    counts = Counter(accuracy.layers.values()).most_common()
    return ", ".join(f"{count} in {name}" for name, count in counts) or "none can be narrowed"


def accuracy_lines(accuracy: Accuracy) -> list[str]:
    return [f"  error     {error_text(accuracy)}", f"  layers    {layers_text(accuracy)}"]


def layer_lines(accuracy: Accuracy) -> list[str]:
    """Each layer with its arithmetic."""
    width = max(map(len, accuracy.layers.values()), default=0)
    return [
        f"    {arithmetic.ljust(width)}  {printable(layer)}"
        for layer, arithmetic in accuracy.layers.items()
    ]
