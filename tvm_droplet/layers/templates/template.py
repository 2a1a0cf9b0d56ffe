"""What all templates have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...cpu.cpu import Cpu
from ...loops.code import Code, Expr
from ...loops.formulas import Evaluation, Formulas, written
from ...loops.loop_nest import LoopNest
from ...shapes.sizes import Extent

DEFAULT_SCHEDULE = "default schedule"  # as the trial log names it
LEAST, MOST = "least", "most"  # among the settings for a range: the measures that they serve
Settings = Mapping[str, Any]
#: Takes the indices of an element and its value.
Sink = Callable[[Sequence[Expr], Expr], None]


class Template(ABC):
    def __init__(self, formulas: Formulas, cpu: Cpu, anchor: LoopNest) -> None:
        self.formulas, self.cpu, self.lanes = formulas, cpu, cpu.lanes()
        self.anchor = anchor  # only element-wise blocks follow it

    @property
    @abstractmethod
    def options(self) -> Mapping[str, Sequence[Any]]:
        """The values of each setting, with similar ones side by side."""

    @property
    @abstractmethod
    def default(self) -> Settings:
        """Chosen by rule."""

    @abstractmethod
    def write(self, code: Code, settings: Settings) -> None: ...

    @property
    @abstractmethod
    def measure(self) -> Extent:
        """The size that decides which settings suit it."""

    def for_any_size(self, settings: Settings) -> Settings:
        """As the template of the same kernel takes them, where its sizes vary."""
        return settings

    def put(self, code: Code, at: Sequence[Expr], value: Expr) -> None:
        """Finish one of the anchor's elements, and store it."""
        evaluation = Evaluation(self.formulas, {written(self.anchor): value})
        code.store(self.formulas.output, at, evaluation.value(self.formulas.output, at))


def nearest(options: Sequence[int], wanted: float) -> int:
    return min(options, key=lambda option: max(option / wanted, wanted / option))
