"""Spend the user's tolerance: choose the arithmetic of each of a model's layers."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from tvm.target import Target

from ..compiler.variants import Lowered
from ..cpu.arithmetics import ARITHMETICS, EXACT
from ..errors import InputError
from ..experience.mixtures import Mixture
from ..graph.origins import nodes_in_origin
from ..runtime.metadata import Accuracy
from ..search.mixtures import MixtureDescent, fastest, needed_tolerance
from ..verify.agreement import Tolerance
from ..verify.allowed_error import Within, error_of
from ..verify.inputs import is_float
from ..verify.reference import Reference
from ..workdir.directory import WorkDirectory
from ..workdir.models import ModelRecord
from .examples import examples_for
from .mixture_trials import MixtureTrials
from .model_build import Built
from .workload import Workload

logger = logging.getLogger(__name__)

T = TypeVar("T")
FEWEST_EXAMPLES = 4  # for an arithmetic whose error depends on the input
_LEAST_SHARE = 0.03  # of a call, in the layers that can take an arithmetic, for it to be compiled
_FOR_COMPILING, _LEAST_FOR_THE_DESCENT = 0.8, 0.2  # of the time
_MOMENT = 0.1  # seconds
_MOST_RETREAT, _LEAST_RETREAT = 0.5, 0.9


class Narrowing:
    def __init__(self, workload: Workload, directory: WorkDirectory, target: Target) -> None:
        assert workload.model and workload.tolerance
        if (exact := Built.of(workload.model, directory.database, target)) is None:
            raise InputError("a tolerance is not for a model that needs TVM's virtual machine")
        self._model, self._tolerance, self._directory = (
            workload.model,
            workload.tolerance,
            directory,
        )
        self._examples = examples_for(self._model, workload.examples)
        self._trials = MixtureTrials(exact, self._examples, directory.database, target)
        self._record = directory.models.setdefault(workload.name, ModelRecord()).mixtures
        self._limit = self._tolerance  # for the stored points; lower once one has failed its check
        has_floats = any(is_float(x.dtype.name) for x in self._model.reference.outputs)
        is_informed = self._examples.given >= FEWEST_EXAMPLES and has_floats
        offered = {x.name for own in self._trials.mixer.offers.values() for x in own}
        self._allowed = [x.name for x in ARITHMETICS.values() if x.is_bounded or is_informed]
        self._allowed = [name for name in self._allowed if name in offered]
        self._is_held_back = len(self._allowed) < len(offered) and has_floats

    def search(self, deadline: float) -> None:
        """It stores all that it measures, and goes on from what is stored."""
        start, record, trials = time.monotonic(), self._record, self._trials
        # Where nothing was faster, the timings get another chance.
        if record.layers != trials.digest_for_timings or not any(record.savings.values()):
            record.layers, record.savings, record.examples = trials.digest_for_timings, {}, ""
        if record.examples != trials.digest_for_errors:
            record.examples, record.errors_alone, record.points = trials.digest_for_errors, {}, []
        try:
            self._time_layers(start + _FOR_COMPILING * (deadline - start))
            now, known = time.monotonic(), list(record.points)
            secs = max(deadline - now, _LEAST_FOR_THE_DESCENT * (deadline - start), _MOMENT)
            descent = MixtureDescent(
                *(record, self._allowed, self._tolerance),
                *(self._compiled(trials.errors_of), self._compiled(trials.rough_error_of)),
                progress=lambda: (time.monotonic() - now) / secs,
            )
            descent.run()
            best = fastest(record, self._tolerance, self._allowed)
            if best and best not in known and not trials.is_faster(best.mixture):
                record.savings = {name: {} for name in record.savings}
            descent.survey()
        finally:
            self._directory.store_models()

    def checked(self) -> Built:
        """The fastest stored mixture that keeps the tolerance on all examples, as now tuned."""
        record, offers = self._record, self._trials.mixer.offers
        record = replace(
            record, points=[x for x in record.points if x.mixture.keys() <= offers.keys()]
        )
        while point := fastest(record, self._limit, self._allowed):
            built = self._trials.built(point.mixture)
            held_out = max(error_of(built.run(x.inputs), x.outputs) for x in self._held_out)
            pairs = zip(self._examples.for_the_search, self._trials.expected, strict=True)
            errors = [error_of(built.run(feed), expected) for feed, expected in pairs]
            worst = needed = max(held_out, *errors)
            if record.examples != self._trials.digest_for_errors:  # nor is its margin of these
                needed = max(worst, needed_tolerance(errors))
            if needed <= self._tolerance:
                model = replace(built.model, exact=self._model, held_out=self._held_out)
                return replace(built, model=self._described(model, point.mixture, worst))
            logger.warning(
                "the fastest mixture of arithmetics needs a tolerance of %.2g on these examples: "
                "a more exact one takes its place",
                needed,
            )
            retreat = max(_LEAST_RETREAT * self._tolerance / needed, _MOST_RETREAT)
            self._limit = retreat * needed_tolerance(point.errors)
        exact = self._trials.built({})
        return replace(exact, model=self._described(self._model, {}, 0.0))

    def advise(self, model: Lowered) -> None:
        """Say what holds the result back."""
        if not self._allowed:
            logger.warning(
                "the model has no layer that a narrower arithmetic could make faster here"
            )
        elif model.exact is None:
            logger.warning("every layer keeps float32: %s", self._why_exact())
        elif not self._examples.given or self._is_held_back:
            logger.warning("%s", self._advice())

    def _why_exact(self) -> str:
        record = self._record
        if not record.savings or record.layers != self._trials.digest_for_timings:
            return "no other arithmetic has been timed in these layers, so tune for longer"
        if not any(record.savings.values()):
            return "none was faster in a narrower arithmetic"
        least = min((needed_tolerance(point.errors) for point in record.points), default=0.0)
        if self._tolerance < least < 1:
            return f"the most exact mixture that was tried needs a tolerance of {least:.2g}"
        return "no mixture that was tried keeps the tolerance, and every integer output"

    def _advice(self) -> str:
        given, gain = self._examples.given, "measure it on inputs like yours"
        if self._is_held_back:
            gain += ", and allow bytes, which are up to twice as fast again"
        where = f"{given} example(s)" if given else "random inputs, for none are given in full"
        return (
            f"the error is measured on {where}, so only arithmetic whose error is bounded for any "
            f"input is used; {FEWEST_EXAMPLES} or more examples (--inputs FOLDER) would {gain}"
        )

    def _time_layers(self, deadline: float) -> None:
        """Of the arithmetics that have no timings, and that there is time to compile."""
        record, trials, secs, new = self._record, self._trials, 0.0, list[str]()
        for name in (name for name in self._allowed if name not in record.savings):
            if trials.share_of(ARITHMETICS[name]) < _LEAST_SHARE:
                record.savings[name] = {}
            elif (start := time.monotonic()) + secs < deadline or (
                not any(record.savings.values()) and not new
            ):
                trials.compile(name)
                secs, new = time.monotonic() - start, [*new, name]
        if new:
            self._compile_stored()
            record.secs, savings = trials.savings()
            record.savings |= savings

    def _compile_stored(self) -> None:
        for name in filter(self._record.savings.get, self._allowed):
            self._trials.compile(name)

    def _compiled(self, measure: Callable[[Mixture], T]) -> Callable[[Mixture], T]:
        """A resumed run compiles the stored arithmetics only if it has something to measure."""

        def measured(mixture: Mixture) -> T:
            self._compile_stored()
            return measure(mixture)

        return measured

    @cached_property
    def _held_out(self) -> list[Reference]:
        names, run = self._model.reference.output_names, self._trials.exact.run
        case = "an example that was kept from the search"
        references = (
            Reference(x, run(x), names, Tolerance(), case) for x in self._examples.held_out
        )
        return [Within.of(reference, self._tolerance) for reference in references]

    def _described(self, model: Lowered, mixture: Mixture, error: float) -> Lowered:
        layers = {
            ", ".join(nodes_in_origin(layer)) or "unnamed": mixture.get(layer, EXACT)
            for layer in self._trials.mixer.offers
        }
        accuracy = Accuracy(self._tolerance, error, self._examples.given, layers)
        return replace(model, accuracy=accuracy)
