"""Everything in a model that cannot be imported, in one message."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from .graphs import describe


@dataclass(frozen=True)
class Fault:
    node: str
    operator: str
    #: As in "is not supported: ...". There is none for an operator that is unknown.
    reason: str = ""


class Refusal(InputError):
    """`before` are the last values that depend on none of the faults."""

    def __init__(self, faults: Sequence[Fault], before: Sequence[str] = ()) -> None:
        super().__init__("; ".join(_causes(faults)))
        self.faults, self.before = list(faults), list(before)

    def with_advice(self, names: set[str]) -> InputError:
        """`names` are those in the user's file, which folding may have changed."""
        if not self.before or not names.issuperset(self.before):
            return InputError(str(self))
        flag = f"--outputs {shlex.quote(','.join(self.before))}"
        return InputError(f"{self}; the model can be cut before that, with {flag}")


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
