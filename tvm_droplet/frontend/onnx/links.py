"""What a model may carry from call to call, as far as the shapes of its tensors tell."""

from collections.abc import Iterator
from dataclasses import replace

from ...runtime.carried import GROWS, KEPT, REPLACED, Carried, Link
from ...runtime.dimensions import Formula, mentions
from ...runtime.metadata import Signature
from ...runtime.tensors import TensorSpec
from .decoder import Roles

_WHOLE_NUMBERS = "bool", "int32", "int64"


def carried_by_shapes(model: Signature, roles: Roles) -> Carried | None:
    """Every pair that does not grow counts as replaced."""
    links = list(_paired(model, roles))
    if not roles.caches:
        no_axes = (None,) * (len(model.inputs) + len(model.outputs))
        return Carried(tuple(links), along=no_axes) if links else None
    if sum(link.kind == GROWS for link in links) != len(roles.caches):
        return None
    if (carried := _with_lengths(model, roles)) is None:
        return None
    for at, spec in enumerate(model.inputs):
        is_lasting = not (_has(spec, carried.past) or _has(spec, carried.new))
        is_alone = all(link.input != at for link in links)
        if is_lasting and is_alone and spec.name.startswith(("past", "encoder")):
            links.append(Link(KEPT, at))
    carried = replace(carried, links=tuple(links))
    linked = {link.input for link in links}
    linked |= {len(model.inputs) + at for at in carried.held_outputs}
    tensors = enumerate((*model.inputs, *model.outputs))
    along = (None if at in linked else _axis_of(spec, carried.new) for at, spec in tensors)
    return replace(carried, along=tuple(along))


def can_be_cut(model: Signature, carried: Carried) -> bool:
    """Whether all that the caller gives and gets can be cut along the new positions."""
    own = carried.supplied | {len(model.inputs) + at for at in carried.held_outputs}
    for at, spec in enumerate((*model.inputs, *model.outputs)):
        serves_all_chunks = at < len(model.inputs) and not _has(spec, carried.new)
        is_fit = serves_all_chunks or carried.along[at] is not None
        if at not in own and (_has(spec, carried.past) or not is_fit):
            return False
    return carried.new is not None


def _paired(model: Signature, roles: Roles) -> Iterator[Link]:
    """Of the pairs whose types fit. Each tensor is in one at most."""
    sources, results = set[str](), set[str]()
    # The shapes of a merged decoder's outputs also depend on its branch.
    is_merged = bool(roles.caches) and any(spec.holds for spec in model.inputs)
    for source, result in roles.pairs:
        at, to = model.input_places[source], model.output_places[result]
        old, new, axis = model.inputs[at], model.outputs[to], roles.caches.get(source)
        is_alike = old.dtype == new.dtype and len(old.shape) == len(new.shape)
        is_alike &= axis is not None or is_merged or old.shape == new.shape
        if is_alike and source not in sources and result not in results:
            sources.add(source)
            results.add(result)
            yield Link(REPLACED if axis is None else GROWS, at, to, axis)


def _with_lengths(model: Signature, roles: Roles) -> Carried | None:
    """Without links: the lengths of the past and of a call, and the inputs that follow them."""
    places = model.input_places
    ranges = {x.name: x for x in model.dimensions if x.step == 1}
    lengths = {model.inputs[places[name]].shape[axis] for name, axis in roles.caches.items()}
    past = ranges.get(str(lengths.pop()))
    if lengths or not past or past.least or not roles.tokens:
        return None
    count = model.inputs[places[roles.tokens]].shape[1]
    new = ranges.get(str(count))
    if not (isinstance(count, int) or (new and new.least == 1 and new is not past)):
        return None

    def ends_in(name: str, *sizes: Formula) -> bool:
        spec = model.inputs[places[name]]
        return spec.dtype in _WHOLE_NUMBERS and spec.shape[-1] in sizes

    totals = ("+", past.name, count), ("+", count, past.name)
    switches = (at for at, spec in enumerate(model.inputs) if spec.holds and "cache" in spec.name)
    return Carried(
        links=(),
        past=past.name,
        new=new.name if new else None,
        count=count if isinstance(count, int) else 0,
        mask=places[roles.mask] if roles.mask and ends_in(roles.mask, *totals) else None,
        positions=tuple(places[name] for name in roles.positions if ends_in(name, count)),
        switch=next(switches, None),
    )


def _axis_of(spec: TensorSpec, name: str | None) -> int | None:
    """The one that has this dimension, if no other axis depends on it."""
    axes = [at for at, size in enumerate(spec.shape) if name and mentions(size, name)]
    return axes[0] if len(axes) == 1 and spec.shape[axes[0]] == name else None


def _has(spec: TensorSpec, name: str | None) -> bool:
    return name is not None and any(mentions(size, name) for size in spec.shape)
