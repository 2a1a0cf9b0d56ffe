"""What a session asks of the compiler, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

#: Of one call: the shapes of the model's inputs, and of the values between its stages.
Seen = dict[str, tuple[int, ...]]
#: By an input's name, the sizes that the user has given for each axis.
GivenSizes = Mapping[str, list[range | None]]


@dataclass(frozen=True)
class Settings:
    threads: int
    sizes: GivenSizes = field(default_factory=dict)
    time_limit: float | None = None
    tolerance: float | None = None
    examples: list[dict[str, Any]] = field(default_factory=list)
    #: Then all of the model goes into one library or nothing does, whatever ONNX Runtime's speed.
    is_for_pytorch: bool = False


@dataclass
class Stage:
    """Some of a model's nodes, and who runs them."""

    is_compiled: bool
    nodes: int
    #: The commonest, as text.
    operators: str
    reasons: list[str]
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    #: The name of its library or ONNX file. A stage that is the whole model in its peer has none.
    file: str = ""
    ranges: str = ""  # as text


@dataclass(frozen=True)
class Padding:
    """Where a mask ends in zeros, these outputs are the same without those positions."""

    mask: str
    along: list[str]  # the inputs whose second axis is the mask's
    outputs: list[str]


@dataclass
class Plan:
    stages: list[Stage]
    inputs: list[str]
    outputs: list[str]
    #: The calls that it was compiled for. The next plan covers them too.
    seen: list[Seen]
    #: How many plans there have been for this model, with this one.
    number: int = 1
    #: A call with more input values gets a new plan, for a part that did not pay may pay then.
    most_values: int | None = None
    #: One with fewer is left to the peer, which was timed faster there. Its caller sees to that.
    least_values: int = 0
    padding: Padding | None = None
    #: What its caller needs for a start that does not read the model.
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def is_compiled(self) -> bool:
        return any(stage.is_compiled for stage in self.stages)


@dataclass(frozen=True)
class Request:
    model: str  # the path of an ONNX file
    feeds: dict[str, Any]
    settings: Settings
    #: The earlier plans' calls, and then what was seen of this one.
    seen: list[Seen]
