"""Many layers descend at once, and what one of them finds guides the others.

A *heat* times a few rivals of every layer against its centre, all in the same calls of the model.
A move's gain is judged by its own readings together with what the same kind of move has gained in
similar layers. Readings add up from heat to heat, and the way back stays open, so none is final.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..experience.belief import Belief
from ..experience.experience import OWN_SPREAD, UNTRIED, Experience
from ..experience.likeness import Likeness
from ..layers.knob import Knob, Settings
from .core.axes import Values

_LEAST_GAIN, _ERRORS = 0.005, 1.5  # for a move to be taken
_FEWEST_PAIRS = 8
_STRIDE_COST = 0.012  # what each further step from the centre is expected to lose
_CROWD = 4  # untried rivals of one kind in a heat, at which the next is worth half as much


@dataclass(eq=False)
class LayerDescent:
    knobs: Sequence[Knob]
    likeness: Likeness
    centre: Values
    #: What its calls take of a call of the model.
    secs: float = 0.0
    #: By rival, its gain over the centre in each pair of readings.
    pairs: dict[Values, list[float]] = field(default_factory=dict)
    built: set[Values] = field(default_factory=set)
    ruled_out: set[Values] = field(default_factory=set)

    def settings(self, values: Values) -> Settings:
        return {knob.name: value for knob, value in zip(self.knobs, values, strict=True)}

    def neighbours(self) -> Iterator[tuple[Values, str, int]]:
        """Each point that differs in one knob, with the kind of that move and its stride."""
        settings = self.settings(self.centre)
        for at, (knob, old) in enumerate(zip(self.knobs, self.centre, strict=True)):
            for new in knob.options if knob.needs is None or settings[knob.needs] else ():
                values = (*self.centre[:at], new, *self.centre[at + 1 :])
                if new != old and values not in self.ruled_out:
                    yield values, knob.kind_of(old, new), knob.steps_between(old, new)


class Rival(NamedTuple):
    layer: LayerDescent
    values: Values
    kind: str
    belief: Belief

    @property
    def worth(self) -> float:
        """The seconds that timing it is expected to take off a call."""
        beyond_the_least = self.belief._replace(gain=self.belief.gain - _LEAST_GAIN)
        return self.layer.secs * beyond_the_least.promise

    @property
    def is_new(self) -> bool:
        return self.values not in self.layer.built

    @property
    def is_favourite(self) -> bool:
        return self.belief.is_above(_LEAST_GAIN, 1.0)


@dataclass(eq=False)
class JointDescent:
    layers: Sequence[LayerDescent]
    experience: Experience
    #: If given, the only kinds of move to try.
    kinds: Collection[str] | None = None

    def ask(self, each: int, most_new: int, least_worth: float = 0.0) -> list[Rival]:
        """The next heat: up to `each` rivals for a layer.

        Only a new one has to be built, which must be worth so many seconds. A move that has won
        elsewhere goes first, in every layer that has it.
        """
        waiting = [rival for layer in self.layers for rival in self._rivals(layer)]
        heat, by_layer, by_kind = list[Rival](), Counter[LayerDescent](), Counter[str]()

        def rank(rival: Rival) -> tuple[bool, float]:
            # What a few layers find out about an untried move serves the others too.
            is_guess = rival.is_new and not rival.is_favourite
            return rival.is_favourite, rival.worth / (1 + is_guess * by_kind[rival.kind] / _CROWD)

        waiting = [x for x in waiting if not x.is_new or x.is_favourite or x.worth > least_worth]
        while waiting := [
            x
            for x in waiting
            if by_layer[x.layer] < each and (by_kind.total() < most_new or not x.is_new)
        ]:
            waiting.remove(rival := max(waiting, key=rank))
            heat.append(rival)
            by_layer[rival.layer] += 1
            by_kind[rival.kind] += rival.is_new
        return heat

    def tell(self, gains: Mapping[Rival, Sequence[float] | None]) -> list[Rival]:
        """Take each pair's gain, or `None` for a failure. Returns the rivals as now believed."""
        for (layer, values, kind, _), own in gains.items():
            layer.built.add(values)
            if own is None:
                layer.ruled_out.add(values)
            else:
                layer.pairs.setdefault(values, []).extend(own)
                self.experience.of(layer.likeness).learn(
                    kind, Belief.from_pairs(layer.pairs[values])
                )
        timed = {(rival.layer, rival.values) for rival in gains}
        layers = dict.fromkeys(rival.layer for rival in gains)
        return [x for layer in layers for x in self._rivals(layer) if (layer, x.values) in timed]

    def move(self, rivals: Sequence[Rival]) -> list[Rival]:
        """Each layer goes to the best of these that has proved itself. Returns those."""
        proved = sorted(filter(_has_won, rivals), key=lambda rival: rival.belief.gain)
        winners = list({rival.layer: rival for rival in proved}.values())
        for layer, values, _, _ in winners:
            layer.pairs = {layer.centre: [-gain for gain in layer.pairs[values]]}
            layer.built.add(layer.centre)
            layer.centre = values
        return winners

    def _rivals(self, layer: LayerDescent) -> Iterator[Rival]:
        of_all = self.experience.expectations(layer.likeness)
        # Its own lesson would count the same readings twice.
        of_others = self.experience.expectations(layer.likeness, of_others=True)
        for values, kind, stride in layer.neighbours():
            if self.kinds is None or kind in self.kinds:
                pairs = layer.pairs.get(values)
                gain, error = (of_others if pairs else of_all).get(kind, UNTRIED)
                belief = Belief(gain - _STRIDE_COST * (stride - 1), error).widened(OWN_SPREAD)
                belief = Belief.pooled([belief, Belief.from_pairs(pairs)]) if pairs else belief
                yield Rival(layer, values, kind, belief)


def _has_won(rival: Rival) -> bool:
    """Others' readings may back its own, but not overrule them."""
    pairs = rival.layer.pairs[rival.values]
    is_ahead = len(pairs) >= _FEWEST_PAIRS and Belief.from_pairs(pairs).gain > 0
    return is_ahead and rival.belief.is_above(_LEAST_GAIN, _ERRORS)
