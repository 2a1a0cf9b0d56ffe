"""A library while it is being checked."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..runtime.deployed import NativeEngine
from ..runtime.library import Library
from ..runtime.metadata import Signature
from .conversation import Conversation
from .reference import Reference, Run, Verdict


@dataclass(frozen=True)
class OnTrial:
    library: Library
    #: Switches on and off that each call begins with NaN in its outputs and its scratch memory.
    poison: Callable[[bool], None] | None = None

    @staticmethod
    def native(signature: Signature, engine: NativeEngine) -> "OnTrial":
        return OnTrial(Library([signature], {signature.name: engine}), engine.poison)

    def judge(self, reference: Reference, run: Run) -> Verdict:
        """`run` makes one call. Only our own runtime has states, and so holds a conversation."""
        if not isinstance(reference, Conversation):
            return reference.judge(run)
        return reference.judge(reference.through(self.library)) if self.poison else Verdict()

    def rounds(self, references: Iterable[Reference]) -> Iterator[Reference]:
        """The references to run it on, each once the memory is ready for that.

        Poison shows a value that a call leaves unwritten. The first comes again at the end, on
        memory as the others have left it, for the borders of padded tensors last between calls.
        """
        if self.poison is None:
            yield from references
            return
        first = None
        self.poison(True)
        for reference in references:
            first = first or reference
            yield reference
        self.poison(False)
        if first:
            yield first
