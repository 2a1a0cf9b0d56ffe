"""What is known of one machine: its habits, its kernels' best schedules, and how moves did."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..cpu.cpu import Habits
from .belief import Belief
from .likeness import Likeness

#: What a move is expected to gain before any kernel has tried it. Most lose a little.
UNTRIED = Belief(-0.01, 0.04)
#: How far a move's gain in one kernel is from its gain in a twin, and what each unit of gap adds.
OWN_SPREAD, _SPREAD_BY_GAP = 0.02, 0.015
_MOST_GAIN = 0.15  # of one lesson, either way; more tells nothing further about other kernels
_MOST_RELATIVES = 32
_MOST_LESSONS = 48  # of one kernel


@dataclass
class Known:
    """One kernel. Of its best schedules it has those that its search has met."""

    likeness: Likeness
    #: By the kind of move, in words that fit any kernel of the family.
    lessons: dict[str, Belief] = field(default_factory=dict)
    settings: dict[str, Any] | None = None  # of a layer
    plan: list[Any] | None = None
    nest_plan: list[Any] | None = None
    #: In MetaSchedule's spaces: which of them, and the decisions.
    decisions: tuple[int, list[Any]] | None = None

    def learn(self, kind: str, belief: Belief) -> None:
        """It takes the place of an earlier lesson, so a lucky one does not last."""
        self.lessons.pop(kind, None)
        self.lessons[kind] = belief._replace(gain=min(max(belief.gain, -_MOST_GAIN), _MOST_GAIN))
        self.lessons = dict(list(self.lessons.items())[-_MOST_LESSONS:])


@dataclass
class Experience:
    habits: Habits = field(default_factory=Habits)
    is_probed: bool = False  # whether the habits have been measured
    kernels: dict[str, Known] = field(default_factory=dict)  # by digest, the latest last

    def of(self, likeness: Likeness) -> Known:
        """A kernel's own entry, to write to."""
        return self.kernels.setdefault(likeness.digest, Known(likeness))

    def relatives(self, likeness: Likeness) -> list[Known]:
        """The nearest first. The very first is the kernel itself, if it is known."""
        gaps = {digest: likeness.gap(known.likeness) for digest, known in self.kernels.items()}
        related = [digest for digest, gap in gaps.items() if gap < math.inf]
        related.sort(key=lambda digest: (digest != likeness.digest, gaps[digest]))
        return [self.kernels[digest] for digest in related[:_MOST_RELATIVES]]

    def expectations(self, likeness: Likeness, *, of_others: bool = False) -> dict[str, Belief]:
        """What each kind of move that has been tried gains in kernels like this one."""
        evidence: defaultdict[str, list[Belief]] = defaultdict(lambda: [UNTRIED])
        for known in self.relatives(likeness):
            if not (of_others and known.likeness.digest == likeness.digest):
                spread = OWN_SPREAD + _SPREAD_BY_GAP * likeness.gap(known.likeness)
                for kind, lesson in known.lessons.items():
                    evidence[kind].append(lesson.widened(spread))
        return {kind: Belief.pooled(beliefs) for kind, beliefs in evidence.items()}

    def copy(self) -> "Experience":
        return copy.deepcopy(self)

    def with_changes(self, learnt: "Experience", before: "Experience") -> "Experience":
        """With all in which `learnt` differs from `before`."""
        changed = {key: x for key, x in learnt.kernels.items() if x != before.kernels.get(key)}
        kernels = {key: x for key, x in self.kernels.items() if key not in changed} | changed
        habits = self.habits if learnt.habits == before.habits else learnt.habits
        return Experience(habits, self.is_probed or learnt.is_probed, kernels)
