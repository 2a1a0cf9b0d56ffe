"""Correct what is assumed of a CPU, from what the same move has gained in all its layers."""

from collections.abc import Iterator

from ..cpu.cpu import Habits
from .belief import Belief
from .experience import OWN_SPREAD, UNTRIED, Experience

_LEAST_GAIN, _ERRORS = 0.015, 2.0  # a habit also serves kernels that are never timed
_FEWEST_LAYERS = 3
_UNROLLS = 1, 2, 4
_LEAST_ROOM, _MOST_ROOM, _ROOM_STEP = 0.3, 3.0, 1.5  # a step is about that of a layer's blocks
_MORE_BLOCKS, _FEWER_BLOCKS = "blocks: up 1", "blocks: down 1"


def alternatives(habits: Habits) -> Iterator[tuple[str, Habits]]:
    """Each neighbour, by the kind of move that it makes in the layers."""
    for knob, name in ("prefetch", "prefetches"), ("stream", "streams"):
        old = getattr(habits, name)
        yield f"{knob}: {old} to {not old}", habits._replace(**{name: not old})
    for unroll in _UNROLLS:
        if unroll in (habits.unroll // 2, habits.unroll * 2):
            yield f"unroll: {habits.unroll} to {unroll}", habits._replace(unroll=unroll)
    if habits.room / _ROOM_STEP >= _LEAST_ROOM:
        yield _MORE_BLOCKS, habits._replace(room=habits.room / _ROOM_STEP)
    if habits.room * _ROOM_STEP <= _MOST_ROOM:
        yield _FEWER_BLOCKS, habits._replace(room=habits.room * _ROOM_STEP)


def correct_habits(experience: Experience) -> None:
    """Take the neighbours that have clearly gained, the best first."""
    while better := _better(experience):
        kind, experience.habits = better
        # These were gains over the former habit, and would count twice.
        for known in experience.kernels.values():
            for own in [x for x in known.lessons if x.split(":")[0] == kind.split(":")[0]]:
                del known.lessons[own]


def has_probes(experience: Experience) -> bool:
    """Whether most of the habits have been put to the test, in whatever layers."""
    kinds = [kind for kind, _ in alternatives(experience.habits)]
    tested = [kind for kind in kinds if len(_lessons(experience, kind)) >= _FEWEST_LAYERS]
    return 2 * len(tested) >= len(kinds)


def _lessons(experience: Experience, kind: str) -> list[Belief]:
    return [known.lessons[kind] for known in experience.kernels.values() if kind in known.lessons]


def _better(experience: Experience) -> tuple[str, Habits] | None:
    gains = {}
    for kind, habits in alternatives(experience.habits):
        lessons = _lessons(experience, kind)
        belief = Belief.pooled([UNTRIED, *(lesson.widened(OWN_SPREAD) for lesson in lessons)])
        if len(lessons) >= _FEWEST_LAYERS and belief.is_above(_LEAST_GAIN, _ERRORS):
            gains[kind, habits] = belief.gain
    return max(gains, key=gains.__getitem__, default=None)
