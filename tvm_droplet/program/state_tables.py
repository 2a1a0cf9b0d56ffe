"""What a model carries from call to call, as the numbers that `state.h` declares."""

from ..runtime.carried import GROWS, KEPT, REPLACED
from ..runtime.dimensions import mentions
from ..runtime.metadata import Signature

_NOTHING = -1


def constants_of(signature: Signature) -> dict[str, int]:
    if (carried := signature.carried) is None:
        return {}
    numbers = {x.name: number for number, x in enumerate(signature.dimensions)}
    new = next((x for x in signature.dimensions if x.name == carried.new), None)
    switch = None if carried.switch is None else signature.inputs[carried.switch].name
    constants = {
        **{"LINKS": len(carried.links), "CONTEXT": carried.context(signature.dimensions) or 0},
        **{"PAST": numbers.get(carried.past or ""), "NEW": numbers.get(carried.new or "")},
        **{"COUNT": carried.count, "CHUNK": new.most if new else max(carried.count, 1)},
        **{
            "MASK": carried.mask,
            "SWITCH": carried.switch,
            "SWITCH_SIZE": numbers.get(switch or ""),
        },
        "TAKES_CHUNKS": int(carried.takes_chunks),
    }
    return {word: _or_nothing(number) for word, number in constants.items()}


def tables_of(signature: Signature) -> dict[str, list]:
    if (carried := signature.carried) is None:
        return {}
    count, kinds = len(signature.inputs), [GROWS, KEPT, REPLACED]
    links = [
        (
            kinds.index(x.kind),
            x.input,
            _NOTHING if x.output is None else count + x.output,
            _or_nothing(x.axis),
        )
        for x in carried.links
    ]
    sizes = [size for link in carried.links for size in signature.inputs[link.input].shape]
    sizes += [] if carried.mask is None else signature.inputs[carried.mask].shape[:1]
    is_lasting = [
        x.name != carried.past and any(mentions(size, x.name) for size in sizes)
        for x in signature.dimensions
    ]
    return {
        "links": links,
        "along": list(map(_or_nothing, carried.along)),
        "is_position": [int(at in carried.positions) for at in range(count)],
        "is_lasting": [*map(int, is_lasting), 0, 0],
    }


def _or_nothing(number: int | None) -> int:
    return _NOTHING if number is None else number
