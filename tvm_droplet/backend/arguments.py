"""What each argument of one of Dynamo's graphs is: an input, a weight, a size or a setting."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Arguments(NamedTuple):
    """By their positions."""

    #: With the axes that may vary.
    inputs: dict[int, list[int]]
    weights: list[int]
    #: With the position of an input that shows it, and the axis.
    sizes: dict[int, tuple[int, int]]
    #: Other numbers, such as a norm's epsilon. Dynamo passes a float in a tensor.
    numbers: list[int]

    def numbers_in(self, arguments: Sequence[object]) -> tuple[object, ...]:
        values = (arguments[at] for at in self.numbers)
        return tuple(x.item() if isinstance(x, torch.Tensor) else x for x in values)


def arguments_of(graph: torch.fx.Graph, examples: Sequence[object]) -> Arguments:
    """Those that the graph does not read are none of these."""
    found, nodes = Arguments({}, [], {}, []), graph.find_nodes(op="placeholder")
    shown: dict[str, tuple[int, int]] = {}
    for at, (node, example) in enumerate(zip(nodes, examples, strict=True)):
        if not (node.users and isinstance(example, torch.Tensor)):
            continue
        # Dynamo marks a module's parameters and buffers so.
        if isinstance(example, torch.nn.Parameter) or hasattr(example, "_dynamo_static_input_type"):
            found.weights.append(at)
        elif example.ndim == 0 and all(user.target == "item" for user in node.users):
            found.numbers.append(at)
        else:
            shape = node.meta["example_value"].shape
            found.inputs[at] = [axis for axis, n in enumerate(shape) if isinstance(n, torch.SymInt)]
            shown |= {str(shape[axis]): (at, axis) for axis in found.inputs[at]}
    for at, (node, example) in enumerate(zip(nodes, examples, strict=True)):
        if node.users and not isinstance(example, torch.Tensor):
            if isinstance(example, torch.SymInt) and str(example) in shown:
                found.sizes[at] = shown[str(example)]
            else:
                found.numbers.append(at)
    return found
