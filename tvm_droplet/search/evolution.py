"""The default explorer: a small evolution, which the hardware's model guides."""

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule import MeasureCandidate, SearchStrategy, TuneContext
from tvm.s_tir.meta_schedule.cost_model import PyCostModel
from tvm.s_tir.meta_schedule.search_strategy import EvolutionarySearch

from .space import Space


def small_evolution(batch_size: int) -> SearchStrategy:
    """Evolution whose cost follows the batch: the stock one replays 2,500 traces for any."""
    return EvolutionarySearch(
        population_size=2 * batch_size,
        init_measured_ratio=0.75,
        init_min_unmeasured=1,
        genetic_num_iters=2,
        genetic_mutate_prob=1.0,
        genetic_max_fail_count=3,
    )


@derived_object
class EfficiencyModel(PyCostModel):
    """The modelled share of the peak as a cost model. It needs no trials, and learns nothing."""

    def __init__(self, space: Space) -> None:
        self._space = space

    def predict(self, context: TuneContext, candidates: list[MeasureCandidate]) -> np.ndarray:
        points = [self._space.settled(self._space.locate(c.sch.trace)) for c in candidates]
        # Parents are drawn in proportion to their score, so a power sharpens the selection.
        return np.clip([self._space.efficiency(point) for point in points], 0.01, 1.0) ** 4
