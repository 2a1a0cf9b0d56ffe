"""Several calls that go on from each other: with explicit caches, and with a library's state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..runtime.carried import KEPT, Carried
from ..runtime.dimensions import Sizes
from ..runtime.library import Library
from ..runtime.metadata import Signature
from ..runtime.tensors import Arrays, Specs, TensorSpec
from .inputs import draw_inputs
from .reference import Kind, Reference, Run, RunExactly

_PROMPT, _STEPS, _LAST_PROMPT = 7, 3, 3
#: From some inputs' shapes, the user's own values for them, as far as there are any.
Examples = Callable[[Sequence[TensorSpec]], Arrays]


class Explicit:
    """What a state does, for any implementation: it passes the carried tensors in and out."""

    def __init__(self, run: Run, signature: Signature) -> None:
        assert signature.carried is not None
        self._run, self._signature, self._carried = run, signature, signature.carried
        self._held: dict[str, np.ndarray] = {}
        self.length = 0

    def step(self, feeds: Arrays, count: int) -> list[np.ndarray]:
        """All outputs, for so many new positions."""
        carried, specs = self._carried, specs_at(self._signature, self.length, count)
        inputs = supplied(specs, carried, self.length) | self._held | dict(feeds)
        outputs = self._run(inputs)
        for link in carried.links:
            name, is_first = specs[link.input].name, carried.switch is not None and not self.length
            is_taken = link.output is not None and (link.kind != KEPT or is_first)
            self._held[name] = outputs[link.output or 0] if is_taken else inputs[name]
        self.length += count
        return outputs


def specs_at(signature: Signature, past: int, count: int) -> Specs:
    """The inputs of one call. Other dimensions have their usual sizes."""
    carried = signature.carried
    assert carried is not None
    sizes: Sizes = {name: n for name, n in ((carried.past, past), (carried.new, count)) if name}
    if carried.switch is not None:
        sizes = {**sizes, signature.inputs[carried.switch].name: int(past > 0)}
    return replace(signature, outputs=()).at(sizes).inputs


def supplied(specs: Specs, carried: Carried, past: int) -> dict[str, np.ndarray]:
    """The mask, the positions and the switch after so many positions, and zeros for the rest."""
    arrays = {at: np.zeros(specs[at].fixed_shape, specs[at].dtype) for at in carried.supplied}
    for at, array in arrays.items():
        if at in carried.positions:
            array[...] = past + np.arange(array.shape[-1])
        elif at == carried.mask or (at == carried.switch and past):
            array[...] = 1
    return {specs[at].name: array for at, array in arrays.items()}


class Turn(NamedTuple):
    feeds: Arrays
    positions: int


def turns_of(
    signature: Signature, counts: Sequence[int], examples: Examples, seed: int
) -> Iterator[Turn]:
    """The first also has what a state keeps, and cannot compute."""
    carried, past = signature.carried, 0
    assert carried is not None
    is_computed = carried.switch is not None
    kept = {
        x.input
        for x in carried.links
        if x.kind == KEPT and not (is_computed and x.output is not None)
    }
    for number, count in enumerate(counts):
        left_out = carried.supplied - (kept if number == 0 else set())
        specs = [x for at, x in enumerate(specs_at(signature, past, count)) if at not in left_out]
        yield Turn(draw_inputs(specs, examples(specs), seed=seed + number), count)
        past += count


@dataclass(frozen=True, eq=False)
class Conversation(Reference):
    """A prompt, steps, a second prompt in chunks, and a last one of which only the end is wanted.

    Its outputs are the model's, with all turns in a row; those that the state holds come from
    the last.
    """

    signature: Signature | None = None
    turns: Sequence[Turn] = ()

    @staticmethod
    def of(
        signature: Signature, ordinary: Reference, run: Run, examples: Examples, seed: int
    ) -> "Conversation":
        turns = list(turns_of(signature, _counts(signature), examples, seed))
        own = {field.name: getattr(ordinary, field.name) for field in fields(Reference)}
        own |= {"inputs": turns[0].feeds, "outputs": _explicitly(run, signature, turns)}
        own |= {"case": "a state that several calls go on from", "kind": Kind.OTHER_SIZES}
        exactly = ordinary.run_exactly and partial(_exactly, ordinary.run_exactly, signature, turns)
        own |= {"run_exactly": exactly, "run_nudged": None}
        return Conversation(**own, signature=signature, turns=turns)

    def through(self, library: Library) -> Run:
        assert self.signature and self.signature.carried
        signature, has_positions = self.signature, self.signature.carried.past is not None

        def run(_: Arrays) -> list[np.ndarray]:
            state, names = library.new_state(), [value.name for value in library.get_outputs()]
            *earlier, last = (turn.feeds for turn in self.turns)
            results = [library.run(names, feeds, state=state) for feeds in earlier]
            results.append(library.run(names, last, state=state, last_only=has_positions))
            return _joined(signature, results)

        return run


def _counts(signature: Signature) -> list[int]:
    carried = signature.carried
    assert carried is not None
    context = carried.context(signature.dimensions)
    if (new := next((x for x in signature.dimensions if x.name == carried.new), None)) is None:
        wanted = [carried.count] * (_STEPS + 1)
    else:
        second = new.most + _STEPS if carried.takes_chunks else 1
        wanted = [min(_PROMPT, new.most), *[1] * _STEPS, second, min(_LAST_PROMPT, second)]
    counts: list[int] = []
    for count in wanted:  # as far as they fit
        if context is None or sum(counts) + count <= context:
            counts.append(count)
    return counts or [1]


def _explicitly(run: Run, signature: Signature, turns: Sequence[Turn]) -> list[np.ndarray]:
    assert signature.carried is not None
    state, axes = Explicit(run, signature), signature.carried.along[len(signature.inputs) :]
    results = [state.step(*turn) for turn in turns]
    pairs = zip(results[-1], axes, strict=True)
    results[-1] = [x if axis is None else x.take([-1], axis) for x, axis in pairs]
    return _joined(signature, results)


def _exactly(
    run: RunExactly, signature: Signature, turns: Sequence[Turn], _: Arrays
) -> list[np.ndarray] | None:
    def certain(inputs: Arrays) -> list[np.ndarray]:
        if (outputs := run(inputs)) is None:
            raise LookupError
        return outputs

    try:
        return _explicitly(certain, signature, turns)
    except LookupError:
        return None


def _joined(signature: Signature, results: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    assert signature.carried is not None
    held = signature.carried.held_outputs
    return [
        arrays[-1] if at in held else np.concatenate([array.ravel() for array in arrays])
        for at, arrays in enumerate(zip(*results, strict=True))
    ]
