"""The core's axes and two more, with words for their moves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .core.axes import INLINE, ROOT, Choice, Factors, Location, Tile, Values


def with_changes(values: Values, changes: Mapping[int, object]) -> Values:
    return tuple(changes.get(index, value) for index, value in enumerate(values))


def directions(old: Sequence[int], new: Sequence[int]) -> str:
    """Which of some sizes grow, shrink and stay, as in ``+-=``."""
    return "".join("+" if b > a else "-" if b < a else "=" for a, b in zip(old, new, strict=True))


@dataclass(frozen=True, kw_only=True)
class NamedTile(Tile):
    name: str = field(compare=False)

    def describe(self, old: Factors, new: Factors) -> str:
        return f"tile of {self.name}: {'x'.join(map(str, old))} to {'x'.join(map(str, new))}"


@dataclass(frozen=True)
class NamedChoice(Choice):
    name: str
    options: tuple[int, ...]

    def describe(self, old: int, new: int) -> str:
        return f"{self.name}: {self.options[old]} to {self.options[new]}"

    def kind_of(self, old: int, new: int) -> str:
        return self.describe(old, new)


@dataclass(frozen=True)
class NamedLocation(Location):
    name: str
    valid: Factors = ()  # at one point, since they depend on its tiles

    def moves(self, location: int, stride: int) -> Iterator[int]:
        """It knows the valid loops, and so steps to the next."""
        valid = self.valid
        at = valid.index(location) if location in valid else 0
        steps = [valid[i] for i in (at + stride, at - stride) if 0 <= i < len(valid)]
        ends = [ROOT, INLINE] if stride == 1 else []
        yield from (other for other in dict.fromkeys(steps + ends) if other != location)

    def describe(self, old: int, new: int) -> str:
        old_place, new_place = (
            {INLINE: "inline", ROOT: "root"}.get(at, f"loop {at}") for at in (old, new)
        )
        return f"location of {self.name}: {old_place} to {new_place}"

    def kind_of(self, old: int, new: int) -> str:
        return f"location: {new if new in (INLINE, ROOT) else directions([old], [new])}"


@dataclass(frozen=True)
class Parallelism:
    """How many jobs the outer loops may be fused into."""

    def moves(self, jobs: int, stride: int) -> Iterator[int]:
        # Loops are fused whole, so a small change would seldom change the kernel.
        factor = 4**stride
        yield from (other for other in (jobs * factor, jobs // factor) if 1 <= other <= 1 << 16)

    def describe(self, old: int, new: int) -> str:
        return f"parallel jobs: {old} to {new}"

    def kind_of(self, old: int, new: int) -> str:
        return f"parallel jobs: {directions([old], [new])}"


@dataclass(frozen=True)
class WholeVectors:
    """Whether vectors whose length is no power of two stay in one piece. See `vector_split`."""

    def moves(self, whole: bool, stride: int) -> Iterator[bool]:
        if stride == 1:
            yield not whole

    def describe(self, old: bool, new: bool) -> str:
        return "vectors: split to whole" if new else "vectors: whole to split"

    def kind_of(self, old: bool, new: bool) -> str:
        return self.describe(old, new)


NamedAxis = NamedTile | NamedChoice | NamedLocation | Parallelism | WholeVectors
