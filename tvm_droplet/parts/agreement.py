"""Whether a model in parts still gives the results of the whole.

Each part has passed its own check. But a model may magnify the last bits of an early one.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..frontend.onnx.graphs import nodes_in
from ..frontend.onnx.operators import RANDOM
from ..verify.allowed_error import USELESS, error_of


def seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that draws the same numbers in the first call of every session."""
    model = copy.deepcopy(model)
    for node in nodes_in(model.graph):
        if node.op_type in RANDOM and all(x.name != "seed" for x in node.attribute):
            seed = sum(node.output[0].encode())  # the same in a part as in the whole
            value = seed if node.op_type == "Dropout" else float(seed)
            node.attribute.append(helper.make_attribute("seed", value))
    return model


def error_between(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """That of the worst output. Some may be sequences, or maps of a classifier's scores."""
    ours, theirs = (list(_arrays_in(list(side))) for side in (outputs, expected))
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return USELESS
    return error_of(ours, theirs)


def _arrays_in(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, list):
        for item in value:
            yield from _arrays_in(item)
    elif isinstance(value, dict):
        yield from (np.array(list(value)), np.array(list(value.values())))
    else:
        yield np.asarray(value)
