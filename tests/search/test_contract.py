"""What MetaSchedule expects of any strategy, for the core and for the package's."""

import pytest
import support
from support import add_stale_record, digests, make_context, matmul
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.space_generator import ScheduleFn

import tvm_droplet
from tvm_droplet.search.core import strategy as core
from tvm_droplet.search.named_sketch import tiles_of

SQUARE = matmul(32, 32, 32)


@pytest.fixture(params=[core.DropletSearch, tvm_droplet.DropletSearch], ids=["core", "package"])
def strategy(request):
    return request.param()


def tiling(*levels):
    def schedule(sch):
        for loop, count in zip(sch.get_loops(sch.get_sblock("C")), levels, strict=False):
            sch.split(loop, sch.sample_perfect_tile(loop, count))

    return schedule


def drive(*arguments, **options):
    """With a cost model, without which the core would not explore by evolution."""
    return support.drive(*arguments, cost_model=ms.cost_model.RandomModel(seed=1), **options)


def sizes(batches):
    return [len(batch) for batch in batches]


def test_a_space_without_a_target_or_mutators_gets_full_batches(strategy):
    context = make_context(SQUARE, None, strategy, space=ScheduleFn(tiling(4, 4, 2), postprocs=[]))
    assert sizes(drive(context, 20, batch=7)) == [7, 7, 6]


@pytest.mark.parametrize(("levels", "points"), [((2, 2), 25), ((), 1)])
def test_a_small_space_is_tried_once_and_whole(levels, points, strategy, target):
    context = make_context(SQUARE, target, strategy, space=ScheduleFn(tiling(*levels), [], [], {}))
    tried = digests(drive(context, 2000, batch=10, secs=lambda _: [0.1, 0.4, 0.5]))
    assert len(tried) == len(set(tried)) == points


def test_a_postprocessor_that_rejects_all_ends_the_search(strategy, target):
    @derived_object
    class Rejecting(ms.postproc.PyPostproc):
        def _initialize_with_tune_context(self, context):
            pass

        def apply(self, sch):
            return False

    space = ScheduleFn(tiling(4, 4, 2), [], [Rejecting()], {})
    assert drive(make_context(SQUARE, target, strategy, space=space), 2000) == []


def test_a_stale_record_is_skipped(strategy, target):
    context, database = make_context(SQUARE, target, strategy), ms.database.MemoryDatabase()
    add_stale_record(database, context.mod, target)
    assert sum(sizes(drive(context, 64, database=database))) == 64


def test_it_descends_on_sixteen_trials_in_default_batches(strategy, target):
    first, *later = drive(make_context(matmul(256, 256, 256), target, strategy), 16, batch=64)
    assert sizes([first, *later]) == [6, 6, 4]
    seen = {tile for candidate in first for tile in enumerate(tiles_of(candidate.sch.trace))}
    steps = [tiles for candidate in later[0] if (tiles := tiles_of(candidate.sch.trace))]
    assert steps and all(seen.intersection(enumerate(tiles)) for tiles in steps)
