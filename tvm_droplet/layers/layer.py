"""What every kind of layer has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from tvm import relax, tirx

from ..cpu.arithmetics import Arithmetic
from ..cpu.cpu import Cpu
from ..cpu.microkernels import FLOAT32, Microkernel
from ..graph.patterns import Graph
from ..loops.code import Code, Tensor
from ..loops.formulas import Evaluation, Formulas, written
from ..shapes.sizes import Extent, usual
from .context import Context
from .knob import Knob, Setting, Settings

DEFAULT_SCHEDULE = "default schedule"  # as the trial log names it
LEAST, MOST = "least", "most"  # among the settings for a range: the measures that they serve
_LIGHT = 8  # instructions of an epilogue that is written out for each result of a tile


class Layer(ABC):
    """The class finds its layers in a graph. An instance is one kernel's layer, on one CPU.

    The kernel may also hold what was fused with the layer: element-wise blocks that follow its
    `anchor`, and those that make its `operand`.
    """

    #: The role of its formula's last block. It is a part of the key of a kernel's records.
    role: ClassVar[str]
    #: An operator in the middle of its pattern, if it is to be found by `gather`.
    spans: ClassVar[str | None] = None
    #: Whether its loops round floats to fewer bits, and so give its formula's results only nearly.
    is_rounded: ClassVar[bool] = False
    #: What it multiplies with.
    microkernel: Microkernel = FLOAT32

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        """What replaces the call, if that is such a layer: a call of its formula."""
        return None

    @classmethod
    def gather(cls, graph: Graph, call: relax.Call) -> relax.Expr | None:
        """The same, once and before all other kinds, for a pattern that holds some of theirs."""
        return None

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        """Whether a kernel has its formula. Kinds that share a role must say more."""
        return cls.role in formulas.roles

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        self.formulas, self.cpu, self.anchor = formulas, cpu, formulas.roles[self.role]

    @abstractmethod
    def make_knobs(self) -> list[Knob]:
        """For a kernel of fixed sizes. Their defaults are the settings of an untuned library."""

    @abstractmethod
    def write(self, code: Code, settings: Settings) -> None:
        """The loops of the whole kernel. They are right for any options of the knobs."""

    @property
    @abstractmethod
    def measure(self) -> Extent:
        """The size that decides which settings suit it, where its sizes vary."""

    def for_any_size(self, settings: Settings) -> Settings:
        """Its settings, as the same layer takes them where its sizes vary."""
        return settings

    @property
    def operand(self) -> Tensor | None:
        """An input that its loops could make a part at a time, in place of the kernel before."""
        return None

    def gains_from_making(self, producer: "Layer") -> bool | None:
        """Whether it is expected to pay to make that layer's result as its `operand`.

        `None` if its loops cannot do that.
        """
        return None

    @property
    def arithmetics(self) -> Sequence[Arithmetic]:
        """The narrower ones that are worth timing, on a CPU that has them."""
        return ()

    @property
    def input_sizes(self) -> Mapping[Tensor, float]:
        """By how much random values for these parameters are too large to be a model's."""
        return {}

    @property
    def flop(self) -> float:
        """Of its sums alone, since a formula's transforms have a branch for every row."""
        sums = [nest for nest in self.formulas.roles.values() if nest.reduced]
        steps = (math.prod(usual(x.dom.extent) for x in nest.block.iter_vars) for nest in sums)
        return float(sum(n * (2 if x.factors else 1) for n, x in zip(steps, sums, strict=True)))

    @property
    def lanes(self) -> int:
        return self.cpu.lanes()

    @cached_property
    def knobs(self) -> list[Knob]:
        return self.make_knobs()

    @property
    def options(self) -> Mapping[str, Sequence[Setting]]:
        return {knob.name: knob.options for knob in self.knobs}

    @property
    def default(self) -> Settings:
        return {knob.name: knob.default for knob in self.knobs}

    def fitting(self, settings: Settings) -> Settings:
        """Those of these that it can take, and its default for the others."""
        options = self.options
        return {**self.default, **{k: x for k, x in settings.items() if x in options.get(k, ())}}

    @property
    def has_light_epilogue(self) -> bool:
        return self.formulas.size_after(written(self.anchor)) <= _LIGHT

    def put(self, code: Code, at: Sequence[tirx.Expr], value: tirx.Expr) -> None:
        """Take one of the anchor's elements through the blocks that follow, and store it."""
        evaluation = Evaluation(self.formulas, {written(self.anchor): value})
        code.store(self.formulas.output, at, evaluation.value(self.formulas.output, at))
