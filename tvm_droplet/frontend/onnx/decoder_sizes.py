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
from ...verify.inputs import draw_inputs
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
    shown = named | _labels(roles, given)
    past, new, total = roles.past, roles.new, roles.label(roles.mask, 1)
    firsts = {roles.label(name, 0) for name, shape in roles.shapes.items() if shape}
    batches = {label for label in firsts - {past, new} if label}
    is_open = _labels(roles, roles.shapes) - shown - batches
    if not roles.tokens or not any(
        "+" not in label or not {past, new} <= shown for label in is_open
    ):
        return shapes, typical
    settings = settings_beside(path) if path else {}
    chosen: dict[str, int | range | str] = dict.fromkeys(batches - shown, 1)
    chosen |= _other_sizes(graph, roles, is_open - {past, new, total}, settings)
    ranged = [label for label in (past, new) if label and label not in named]
    if past and total and total not in {*named, past, new} and (ranged or total not in shown):
        chosen[total] = f"{past}+{new or roles.shapes[roles.tokens][1]}"

    def with_context(context: int) -> dict[str, Any]:
        ranges = {past: range(context), new: range(1, min(_CHUNK, context) + 1)}
        return chosen | {label: ranges[label] for label in ranged}

    def inputs_at(context: int) -> Arrays:
        specs, dimensions = inputs_of(graph, {**with_context(max(context, 2)), **shapes}, {})
        ends = (
            {past: context - 1}
            if past in ranged
            else {new: min(context, _CHUNK)}
            if not past
            else {}
        )
        sizes = {x.name: ends.get(x.name, max(x.least, 1)) for x in dimensions}
        arrays = draw_inputs(
            [spec.at(sizes) for spec in specs if spec.name not in roles.caches], {}, positive=True
        )
        for spec in (spec.at(sizes) for spec in specs):
            if spec.name in roles.caches or spec.name in roles.positions:
                arrays[spec.name] = np.zeros(spec.fixed_shape, spec.dtype)
        for name in roles.positions:
            arrays[name] += context - 1
        return arrays

    context = _CHUNK
    if past in ranged or (ranged and not past):
        each = sum(inputs_at(2)[name].nbytes for name in roles.caches)
        context = _longest_that_runs(open_run(), inputs_at, _context(graph, settings, each))
    chosen = with_context(context)
    listed = ", ".join(f"{label}={as_given(size)}" for label, size in chosen.items())
    logger.info(
        "it is a decoder, with %d caches: taking %s (--shape changes that)",
        len(roles.caches),
        listed,
    )
    usual = {past: [min(_TYPICAL_PAST, context // 2)], new: [1, min(_TYPICAL_PROMPT, context // 2)]}
    return {**chosen, **shapes}, {**{label: usual[label] for label in ranged}, **typical}


def _labels(roles: Roles, names: Mapping[str, object]) -> set[str]:
    """Those in the shapes of these inputs."""
    return {size for name in names for size in roles.shapes.get(name, ()) if isinstance(size, str)}


def _other_sizes(
    graph: onnx.GraphProto, roles: Roles, labels: set[str], settings: Mapping[str, Any]
) -> dict[str, int | range | str]:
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
