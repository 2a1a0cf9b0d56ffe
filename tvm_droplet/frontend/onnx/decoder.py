"""Which of a file's inputs are a decoder's tokens, caches, mask and positions."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from ...errors import InputError, cause, suggest
from .inputs import declared_shapes
from .pairs import growing_axis, pairs_in
from .rescaling import rescales_positions

_PRESENT = re.compile(r"present.*[._](key|value)s?([._].*)?")
_CACHE = re.compile("past|cache|key|value")
_POSITIONS = "position_ids", "cache_position"


@dataclass(frozen=True)
class Roles:
    """Guesses by the graph and by names. `carrying` confirms them, by running the model."""

    shapes: Mapping[str, list[int | str]]  # of the inputs, as the file declares them
    pairs: list[tuple[str, str]]
    caches: Mapping[str, int]  # the inputs that grow, with their axes
    tokens: str | None = None
    mask: str | None = None
    positions: tuple[str, ...] = ()
    #: Whether it is so surely a decoder that its sizes may be guessed. Any model may concatenate.
    is_decoder: bool = False
    rescales: bool = False  # whether a long call has other rotary angles

    def label(self, name: str | None, axis: int) -> str | None:
        """The file's name for an input's size along an axis, if that is open."""
        size = self.shapes[name][axis] if name else None
        return size if isinstance(size, str) else None

    @property
    def past(self) -> str | None:
        return next((self.label(*cache) for cache in self.caches.items()), None)

    @property
    def new(self) -> str | None:
        return self.label(self.tokens, 1)


def roles_in(graph: onnx.GraphProto, state: Mapping[str, str]) -> Roles:
    """`state` has the user's own pairs, of an input and an output."""
    shapes = {x: shape for x, shape in declared_shapes(graph).items() if shape is not None}
    outputs = [value.name for value in graph.output]
    for pair in state.items():
        for name, names, side in zip(
            pair, (list(shapes), outputs), ("input", "output"), strict=True
        ):
            if name not in names:
                raise InputError(
                    f"the state cannot hold {name!r}, which is no {side}{suggest(str(name), names)}"
                )
    pairs = [*state.items(), *(pair for pair in pairs_in(graph, shapes) if pair[0] not in state)]
    axes = {name: _axis_of(graph, name, shapes[name]) for name, _ in pairs}
    caches = {name: axis for name, axis in axes.items() if axis is not None}
    is_decoder = any(map(_PRESENT.fullmatch, outputs)) or any(
        axis > 0 and _CACHE.search(name) for name, axis in caches.items()
    )
    if not caches and not is_decoder:
        return Roles(shapes, pairs, {})
    others = [
        name for name in shapes if name not in axes and not name.startswith(("past", "encoder"))
    ]
    masks = [name for name in others if "mask" in name and len(shapes[name]) == 2]
    positions = tuple(
        name for name in others if name.endswith(_POSITIONS) and len(shapes[name]) in (1, 2)
    )
    tokens = [name for name in others if name not in (*masks, *positions) and len(shapes[name]) > 1]
    firsts = next(iter(tokens), None), next(iter(masks), None)
    rescales = rescales_positions(graph, positions)
    return Roles(shapes, pairs, caches, *firsts, positions, is_decoder, rescales)


def _axis_of(graph: onnx.GraphProto, name: str, shape: list[int | str]) -> int | None:
    if len(shape) < 2:
        return None
    if (axis := growing_axis(graph, name, len(shape))) is None:
        labels = (at for at, size in enumerate(shape) if re.fullmatch(r"past_\w+", str(size)))
        axis = next(labels, None)
    return axis if axis is not None and isinstance(shape[axis], str) else None


def settings_beside(model: Path) -> dict[str, Any]:
    """Those of onnxruntime-genai for its decoder, or else those of Hugging Face."""
    for name in "genai_config.json", "config.json":
        if not (path := model.with_name(name)).is_file():
            continue
        try:
            content = dict(json.loads(path.read_bytes()))
            own = dict(content.get("model", {})) if name.startswith("genai") else content
            return own | dict(own.get("decoder") or {})
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read {path}: {cause(error)}") from None
    return {}
