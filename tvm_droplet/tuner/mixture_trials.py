"""Build a model's mixtures of arithmetics, time their layers, and measure their errors."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from tvm import relax
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..compiler.mixing import Mixer
from ..compiler.variants import schedule
from ..cpu.arithmetics import ARITHMETICS, INT8, Arithmetic
from ..cpu.cpu import Cpu
from ..experience.mixtures import Mixture
from ..layers.channels import Channels
from ..measure.profiling import ModelClock, Timing
from ..measure.turns import take_turns
from ..program.listening import listening
from ..program.objects import objects_of
from ..program.program import Program
from ..program.switchboard import Switchboard
from ..search.whole_model import gains
from ..shapes.ranges import tuned_sizes
from ..targets.target import threads_of
from ..verify.allowed_error import error_of
from .examples import Examples, digest_of
from .model_build import Built

_ROUNDS, _SECS = 6, 1.0
_LEAST_GAIN, _PVALUE = 0.02, 0.05  # of a layer, for its step to be taken
_SAMPLE = 256
_LISTENED_TO = 8  # examples
_ROUGH_SECS, _MOST_ROUGH_EXAMPLES = 0.05, 4  # for the error of one layer alone


class MixtureTrials:
    def __init__(
        self, exact: Built, examples: Examples, database: ms.Database, target: Target
    ) -> None:
        cpu = Cpu.of(target)
        assert cpu is not None
        self.exact, self.mixer = exact, Mixer(exact.model, cpu)
        self._examples, self._database, self._target = examples, database, target
        self._programs: dict[str, Program] = {}

    @cached_property
    def expected(self) -> list[list[np.ndarray]]:
        """What float32 gives for the search's examples."""
        return [self.exact.run(feed) for feed in self._examples.for_the_search]

    @cached_property
    def digest_for_timings(self) -> str:
        launches = [x for x in self.exact.program.launches if x.origin in self.mixer.offers]
        layers = [(x.origin, [str(value.shape) for value in x.values]) for x in launches]
        setting = threads_of(self._target), tuned_sizes(self.exact.model.dimensions)
        return digest_of([np.array(repr((layers, setting)))])

    @cached_property
    def digest_for_errors(self) -> str:
        """A few values of each of the layers' weights are enough to tell a model trained anew."""
        packings = self.exact.model.lowerings.packings
        weights = (np.from_dlpack(x.value).reshape(-1) for x in {x: 0 for x, _ in packings})
        samples = sorted((x[:: x.size // _SAMPLE + 1] for x in weights), key=np.ndarray.tobytes)
        return digest_of(
            [*samples, *(x for y in self._examples.for_the_search for x in y.values())]
        )

    def share_of(self, arithmetic: Arithmetic) -> float:
        """Of a call, in the layers that can take it."""
        offers, secs = self.mixer.offers, self.exact.clock.call()[1]
        can_take = [arithmetic in offers.get(x.origin, ()) for x in self.exact.program.launches]
        return float(secs[can_take].sum() / (secs.sum() or 1))

    def built(self, mixture: Mixture) -> Built:
        """As a model of its own."""
        for name in dict.fromkeys(mixture.values()):
            self._lower(ARITHMETICS[name])
        built = Built.of(self.mixer.mixed(mixture), self._database, self._target)
        assert built is not None
        return built

    def compile(self, name: str) -> None:
        """An arithmetic's kernels. All that are to be measured must be, before the first is."""
        if name not in self._programs:
            self._lower(ARITHMETICS[name])
            uniform = self.mixer.mixed(dict.fromkeys(self.mixer.offers, name))
            program = schedule(uniform, self._database, self._target).program
            assert program is not None
            objects_of(program.kernels, self._target)
            self._programs[name] = program

    def errors_of(self, mixture: Mixture, count: int | None = None) -> list[float]:
        """On each of the search's examples, or on the first so many."""
        board, built = self._board
        board.set(mixture)
        pairs = zip(self._examples.for_the_search[:count], self.expected, strict=False)
        return [error_of(built.run(feed), expected) for feed, expected in pairs]

    def rough_error_of(self, mixture: Mixture) -> float:
        count = min(math.ceil(_ROUGH_SECS / self.exact.clock.secs), _MOST_ROUGH_EXAMPLES)
        return float(np.sqrt(np.mean(np.square(self.errors_of(mixture, count)))))

    def savings(self) -> tuple[float, dict[str, dict[str, float]]]:
        """A call's seconds in float32; and by arithmetic and layer, what a step takes off that.

        With ranges, each of the tuned sizes counts alike.
        """
        board, built = self._board
        mixtures = [{}, *(dict.fromkeys(self.mixer.offers, name) for name in self._programs)]
        clocks = [built.clock_at(sizes) for sizes in tuned_sizes(built.model.dimensions)]
        by_size = [self._in_rounds(mixtures, clock) for clock in clocks if clock] or [
            self._in_rounds(mixtures, built.clock)
        ]
        rounds = min(len(own[0].calls) for own in by_size)
        exact, *others = np.mean(
            [[x.kernels[:rounds] / np.median(own[0].calls) for x in own] for own in by_size], axis=0
        )
        secs = self._in_rounds([{}], built.clock, 1, 0.0)[0].calls[0]
        savings: dict[str, dict[str, float]] = {}
        for name, shares in zip(self._programs, others, strict=True):
            own, savings[name] = [x for x in board.alternatives if x.arithmetic == name], {}
            for layer in dict.fromkeys(x.layer for x in own):
                before = exact[:, [x.exact_launch for x in own if x.layer == layer]].sum(axis=1)
                after = shares[:, [x.launch for x in own if x.layer == layer]].sum(axis=1)
                # A branch that is not taken has no time.
                if before.all() and gains(after / before / (1 - _LEAST_GAIN), _PVALUE):
                    savings[name][layer] = float(secs * (np.median(before) - np.median(after)))
        return float(secs), savings

    def is_faster(self, mixture: Mixture) -> bool:
        """In whole calls, than float32."""
        exact, own = self._in_rounds([{}, mixture], self._board[1].clock, _ROUNDS, _SECS / 2)
        return bool(np.median(own.calls / exact.calls) < 1)

    def _in_rounds(
        self,
        mixtures: Sequence[Mixture],
        clock: ModelClock,
        rounds: int = _ROUNDS,
        secs: float = _SECS,
    ) -> list[Timing]:
        def turn(mixture: Mixture) -> tuple[float, np.ndarray]:
            self._board[0].set(mixture)
            return clock.turn()

        turns = {side: partial(turn, mixture) for side, mixture in enumerate(mixtures)}
        return list(map(Timing.of, take_turns(turns, rounds, secs).values()))

    @cached_property
    def _board(self) -> tuple[Switchboard, Built]:
        board = Switchboard(self.exact.program, self._programs)
        return board, Built.around(self.exact.model, board.program, self._target)

    def _lower(self, arithmetic: Arithmetic) -> None:
        if not self.mixer.has(arithmetic):
            self.mixer.add(arithmetic, self._channels() if arithmetic is INT8 else {})

    def _channels(self) -> dict[relax.Expr, Channels]:
        """By the constant with each layer's weights."""
        model, (program, moments) = self.exact.model, listening(self.exact.program)
        built = Built.around(model, program, self._target)
        for own in moments.values():  # its first call was not on an example
            own.copyfrom(np.zeros(own.shape, "float32"))
        for feed in self._examples.for_the_search[:_LISTENED_TO]:
            built.run(feed)
        return {
            source: Channels.of(*moments[packed.value.data_ptr()].numpy())
            for (source, _), packed in model.lowerings.packings.items()
            if packed.value.data_ptr() in moments
        }
