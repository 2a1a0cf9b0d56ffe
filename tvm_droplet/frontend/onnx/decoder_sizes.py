"""Sizes and ranges for those of a decoder's dimensions that the user has left open."""

import bisect
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...errors import InputError
from ...runtime.tensors import Arrays
from ...shapes.settling import Shapes, Typical, as_given
from ...verify.reference import Run
from .decoder import Roles, settings_beside
from .graphs import attribute_values, nodes_in
from .inputs import inputs_of

logger = logging.getLogger(__name__)

_CHUNK = 256  # positions in one call; more are no faster, and need more memory
_TYPICAL_PROMPT, _TYPICAL_PAST = 128, 256
_UNSTATED_CONTEXT, _LEAST_CONTEXT = 2048, 1024
_MOST_CACHE_BYTES = 1 << 29  # the check holds several copies of the longest caches
_LONGEST_ENCODING = 512
_Chosen = dict[str, int | range | str]
_CONTEXT_KEYS = "context_length", "max_position_embeddings", "max_target_positions", "n_positions"


def decoder_sizes(
    graph: onnx.GraphProto,
    roles: Roles,
    shapes: Shapes,
    given: Arrays,
    typical: Typical,
    path: Path | None,
    open_run: Callable[[], Run],
) -> tuple[Shapes, Typical]:
    """The user's, completed. Where they leave nothing open, they stay as they are."""
    named = {*shapes, *_labels(roles, shapes)}
    shown, past, new = named | _labels(roles, given), roles.past, roles.new
    firsts = {roles.label(name, 0) for name, shape in roles.shapes.items() if shape}
    batches = {label for label in firsts - {past, new} if label}
    left_open = _labels(roles, roles.shapes) - shown - batches
    if {past, new} <= shown:  # a name such as "past + new" then speaks for itself
        left_open = {label for label in left_open if "+" not in label}
    if not (roles.is_decoder and roles.tokens and left_open):
        return shapes, typical
    settings = settings_beside(path) if path else {}
    chosen: _Chosen = dict.fromkeys(batches - shown, 1)
    chosen |= _other_sizes(graph, roles, left_open - {past, new}, settings)
    if past and (total := roles.label(roles.mask, 1)) and total not in {*named, past, new}:
        chosen[total] = f"{past}+{new or roles.shapes[roles.tokens][1]}"

    def with_context(context: int) -> _Chosen:
        ranges = {past: range(context), new: range(1, min(_CHUNK, context) + 1)}
        return chosen | {x: sizes for x, sizes in ranges.items() if x and x not in named}

    def last_call(context: int) -> Arrays:
        return _last_call(graph, roles, {**with_context(context), **shapes}, context)

    context = _CHUNK
    if (past or new) not in named:
        each = sum(array.nbytes for name, array in last_call(2).items() if name in roles.caches)
        context = _longest_that_runs(open_run(), last_call, _context(graph, settings, each))
    listed = ", ".join(f"{x}={as_given(size)}" for x, size in with_context(context).items())
    logger.info("it is a decoder: taking %s (--shape changes that)", listed)
    shapes = {**with_context(context), **shapes}
    return shapes, {**_typical(graph, roles, shapes), **typical}


def _typical(graph: onnx.GraphProto, roles: Roles, shapes: Shapes) -> Typical:
    """A token and a prompt, after some past."""
    wanted = {roles.past: [_TYPICAL_PAST], roles.new: [1, _TYPICAL_PROMPT]}
    _, dimensions = inputs_of(graph, shapes, {})
    return {
        x.name: [max(min(size, (x.most + 1) // 2), x.least, 1) for size in wanted[x.name]]
        for x in dimensions
        if x.name in wanted and x.step == 1
    }


def _last_call(graph: onnx.GraphProto, roles: Roles, shapes: Shapes, context: int) -> Arrays:
    """Inputs that reach the end of a context, and are as small as can be otherwise."""
    specs, dimensions = inputs_of(graph, shapes, {})
    longest = roles.past or roles.new
    sizes = {x.name: x.most if x.name == longest else max(x.least, 1) for x in dimensions}
    arrays = {}
    for spec in (spec.at(sizes) for spec in specs):
        fill = context - 1 if spec.name in roles.positions else int(spec.name not in roles.caches)
        arrays[spec.name] = np.full(spec.fixed_shape, fill, spec.dtype)
    return arrays


def _labels(roles: Roles, names: Mapping[str, object]) -> set[str]:
    """Those in the shapes of these inputs."""
    return {size for name in names for size in roles.shapes.get(name, ()) if isinstance(size, str)}


def _other_sizes(
    graph: onnx.GraphProto, roles: Roles, labels: set[str], settings: Mapping[str, Any]
) -> _Chosen:
    """The size of a head, the length of an encoder's result, and other names for the ranges."""
    sizes: dict[str | None, int | range | str | None] = {}
    source = settings.get("max_source_positions")
    for label in labels:
        if label.startswith("encoder_sequence_length"):
            sizes[label] = source or range(1, _LONGEST_ENCODING + 1)
    head = _head_size(graph) or settings.get("head_size") or settings.get("head_dim")
    for name, axis in roles.caches.items():
        sizes |= {roles.label(name, -1): head, roles.label(name, axis): roles.past}
    sizes |= {roles.label(name, -1): roles.new for name in roles.positions}
    return {label: size for label, size in sizes.items() if label in labels and label and size}


def _head_size(graph: onnx.GraphProto) -> int | None:
    """From the columns of the product that makes the values of a ``GroupQueryAttention``."""
    nodes, shapes = nodes_in(graph), {tensor.name: tensor.dims for tensor in graph.initializer}
    makers = {name: node for node in nodes for name in node.output}
    for node in (node for node in nodes if node.op_type == "GroupQueryAttention"):
        settings, is_packed = attribute_values(node), not node.input[2]
        heads = settings["kv_num_heads"] * (1 + is_packed) + settings["num_heads"] * is_packed
        maker = makers.get(node.input[0 if is_packed else 2])
        if maker and maker.op_type == "MatMulNBits":
            return int(attribute_values(maker)["N"] // heads)
        if maker and maker.op_type in ("MatMul", "Add") and shapes.get(maker.input[1]):
            return int(shapes[maker.input[1]][-1] // heads)
    return None


def _context(graph: onnx.GraphProto, settings: Mapping[str, Any], bytes_of_each: int) -> int:
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    rotating = (node for node in nodes_in(graph) if node.op_type == "GroupQueryAttention")
    limits = [rows[name] for node in rotating for name in node.input[7:9] if name in rows]
    limits += [settings[key] for key in _CONTEXT_KEYS if isinstance(settings.get(key), int)]
    affordable = 2 ** int(math.log2(max(_MOST_CACHE_BYTES / max(bytes_of_each, 1), _LEAST_CONTEXT)))
    return int(max(min(*limits or [_UNSTATED_CONTEXT], affordable if bytes_of_each else _CHUNK), 2))


def _longest_that_runs(run: Run, inputs_at: Callable[[int], Arrays], most: int) -> int:
    """A table of positions may end sooner than any setting says."""

    def fails(context: int) -> bool:
        try:
            run(inputs_at(context))
        except InputError:
            return True
        return False

    if not fails(most) or fails(2):  # in the second case the check will say why
        return most
    return bisect.bisect_left(range(most), True, lo=3, key=fails) - 1
