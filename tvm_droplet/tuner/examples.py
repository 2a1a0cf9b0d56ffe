"""The user's examples of a model's inputs."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.lowering import signature_of
from ..compiler.variants import Lowered
from ..errors import InputError
from ..frontend.sized_checks import stretched
from ..runtime.metadata import Signature
from ..runtime.tensors import Arrays, Specs, require_known_names, sizes_shown
from ..verify.inputs import check_given, draw_inputs

_KEPT_BACK = 4  # one example in so many
_MOST_FOR_THE_SEARCH = 24
_SEEDED = 8  # in place of the user's


class FileOfArrays(dict[str, np.ndarray]):
    """An example that messages can name."""

    def __init__(self, path: str, arrays: Arrays) -> None:
        super().__init__(arrays)
        self.path = path


class Examples(NamedTuple):
    for_the_search: list[Arrays]
    held_out: list[Arrays]
    #: How many different ones the user has given. Without any, they are seeded.
    given: int


def feeds_in(inputs: Any, *, is_pytorch: bool) -> list[Any]:
    """`inputs=` may be one feed or several. PyTorch's may also be tuples."""
    if inputs is None:
        return []
    if is_pytorch:
        is_several = isinstance(inputs, list) and all(
            isinstance(x, Mapping | tuple) for x in inputs
        )
    else:
        is_several = isinstance(inputs, list | tuple)
    feeds = list(inputs) if is_several else [inputs]
    if not feeds:
        raise InputError("inputs is an empty list")
    for feed in () if is_pytorch else feeds:
        if not isinstance(feed, Mapping):
            kind = f"{type(inputs).__name__} with a " * is_several + type(feed).__name__
            raise InputError(f"inputs must be a dict of arrays by name, or several; not a {kind}")
    return feeds


def checked_feeds(model: Lowered, feeds: Sequence[Arrays]) -> list[Arrays]:
    """Without what the first has for a part of the model that was cut off."""
    signature = signature_of(model)
    ignored = set(feeds[0]).difference(spec.name for spec in signature.inputs) if feeds else ()
    kept: list[Arrays] = [{k: x for k, x in feed.items() if k not in ignored} for feed in feeds]
    for number in range(1, len(feeds)):  # the front end has seen the first
        try:
            check_given(sized_like(signature, kept[number]), kept[number])
            if missing := sorted(kept[0].keys() - kept[number].keys()):
                raise InputError(f"it lacks {missing[0]!r}, which the first has")
        except InputError as error:
            name = getattr(feeds[number], "path", f"inputs[{number}]")
            raise InputError(f"in {name}: {error}") from None
    return kept


def sized_like(signature: Signature, given: Arrays) -> Specs:
    """Its inputs, at the sizes of the given ones."""
    if not signature.dimensions:
        return signature.inputs
    require_known_names(given, [spec.name for spec in signature.inputs])
    return signature.at(sizes_shown(signature.inputs, signature.dimensions, given)).inputs


def completed(model: Lowered, given: Arrays) -> Arrays:
    """With the values of the ordinary reference for the inputs that it lacks."""
    specs = sized_like(signature_of(model), given)
    return draw_inputs(specs, {**stretched(model.reference.inputs, specs), **given})


def examples_for(model: Lowered, feeds: Sequence[Arrays]) -> Examples:
    """A feed that lacks an input is no example, but its values go into the seeded ones."""
    needed = {spec.name for spec in model.inputs if spec.holds is None}
    whole = [completed(model, feed) for feed in feeds if needed.issubset(feed)]
    # A twin of one of the search's examples would not be kept from it.
    examples = list({digest_of(feed.values()): feed for feed in whole}.values())
    given = len(examples)
    if given == 1:
        return Examples(examples, examples, given)
    if not examples:
        known = stretched(feeds[0], model.inputs) if feeds else {}
        examples = [draw_inputs(model.inputs, known, seed=seed) for seed in range(_SEEDED)]
    places = [at for at in range(len(examples)) if at % _KEPT_BACK != 1]
    count = min(len(places), _MOST_FOR_THE_SEARCH)
    chosen = [places[number * len(places) // count] for number in range(count)]
    others = [feed for at, feed in enumerate(examples) if at not in chosen]
    return Examples([examples[at] for at in chosen], others, given)


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]
