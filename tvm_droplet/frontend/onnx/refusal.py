"""Everything in a model that cannot be imported, in one message."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import InputError
from .graphs import describe

_MOST_CAUSES = 3


@dataclass(frozen=True)
class Fault:
    node: str
    operator: str
    #: As in "is not supported: ...". There is none for an operator that is unknown.
    reason: str = ""
    #: Whether it would go if the inputs that choose a branch were dimensions.
    needs_switches: bool = False
    #: Whether other ranges, or fixed sizes, might mend it.
    is_of_ranges: bool = False


class Refusal(InputError):
    """`before` are the last values that depend on none of the faults."""

    def __init__(self, faults: Sequence[Fault], before: Sequence[str] = ()) -> None:
        causes = _causes(faults)
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = [f"and {len(causes) - _MOST_CAUSES} more causes"]
        super().__init__("; ".join(causes))
        self.faults, self.before = list(faults), list(before)


class PlacedRefusal(InputError):
    """With each fault go the nearest values of the user's own file that it spoils."""

    def __init__(self, message: str, places: Mapping[Fault, Sequence[str]]) -> None:
        super().__init__(message)
        self.places = places


def _causes(faults: Sequence[Fault]) -> list[str]:
    causes = []
    if unknown := sorted({fault.operator for fault in faults if not fault.reason}):
        causes.append(f"the model uses operators that are not supported: {', '.join(unknown)}")
    alike: dict[tuple[str, str], list[str]] = {}
    for fault in faults:
        if fault.reason:
            alike.setdefault((fault.operator, fault.reason), []).append(fault.node)
    for (operator, reason), (first, *others) in alike.items():
        more = f", like {len(others)} more," if others else ""
        causes.append(f"{describe(first, operator)}{more} {reason}")
    return causes
