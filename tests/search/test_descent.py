"""The descent on made-up landscapes."""

import numpy as np
import pytest
from scipy import stats

from tvm_droplet.search.core.significance import is_faster
from tvm_droplet.search.descent import Descent
from tvm_droplet.search.tracked_descent import TrackedDescent


def grid_neighbours(point, stride):
    for axis in range(len(point)):
        for step in (stride, -stride):
            moved = (*point[:axis], point[axis] + step, *point[axis + 1 :])
            if 0 <= moved[axis] < 20:
                yield moved


def descend(timings, start, batch=4, pvalue=0.05):
    descent, asked = TrackedDescent(start, timings(start), grid_neighbours, pvalue), []
    while points := descent.ask(batch):
        assert len(points) <= batch
        asked += points
        descent.tell({point: timings(point) for point in points})
    assert len(asked) == len(set(asked))
    assert descent.at_optimum
    return descent.centre, asked


def bowl(point, bottom=(13, 4)):
    return [1 + abs(point[0] - bottom[0]) + abs(point[1] - bottom[1])]


@pytest.mark.parametrize("batch", [1, 4, 64])
def test_reaches_the_bottom_of_a_convex_landscape(batch):
    assert descend(bowl, (0, 19), batch)[0] == (13, 4)


@pytest.mark.parametrize("seed", range(5))
def test_reaches_the_bottom_through_noise(seed):
    rng = np.random.default_rng(seed)
    assert descend(lambda p: list(bowl(p) * rng.normal(1, 0.01, 5)), (5, 10))[0] == (13, 4)


def test_stays_put_on_a_flat_landscape():
    centre, asked = descend(lambda _: [1.0, 1.0, 1.0], (10, 10))
    assert centre == (10, 10)
    assert set(asked) == set(grid_neighbours((10, 10), 1))


def test_noise_alone_seldom_moves_it():
    rng = np.random.default_rng(0)
    ends = [descend(lambda _: list(rng.normal(1, 0.05, 5)), (9, 9), pvalue=0.01) for _ in range(50)]
    assert sum(centre != (9, 9) for centre, _ in ends) <= 6


def test_speculation_jumps_a_wall_of_failures():
    def walled(point):
        return None if point[0] == 8 else bowl(point)

    assert descend(walled, (7, 4), batch=1)[0] == (7, 4)
    assert descend(walled, (7, 4), batch=8)[0] == (13, 4)


def test_speculation_fills_a_batch_nearest_first():
    points = Descent((10, 10), [1.0], grid_neighbours, 0.05).ask(10)
    assert [abs(x - 10) + abs(y - 10) for x, y in points] == [1] * 4 + [2] * 4 + [3] * 2


def test_points_that_are_not_admitted_take_no_place():
    points = Descent((10, 10), [1.0], grid_neighbours, 0.05).ask(4, lambda point: point[0] == 10)
    assert points == [(10, 11), (10, 9), (10, 12), (10, 8)]


def test_ends_in_the_basin_of_its_start():
    def two_basins(point):
        return min(bowl(point, (2, 2)), [bowl(point, (17, 17))[0] - 0.5])

    assert descend(two_basins, (4, 0))[0] == (2, 2)
    assert descend(two_basins, (15, 19))[0] == (17, 17)


def test_the_t_test_agrees_with_scipy():
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(200):
        ours = list(rng.normal(0.97, 0.03, rng.integers(2, 8)))
        theirs = list(rng.normal(1, 0.02, rng.integers(2, 8)))
        verdicts.append(is_faster(ours, theirs, 0.05))
        test = stats.ttest_ind(ours, theirs, equal_var=False, alternative="less")
        assert verdicts[-1] == (test.pvalue <= 0.05)
    assert 40 < sum(verdicts) < 160


@pytest.mark.parametrize(
    ("secs", "pvalue", "faster"),
    [(0.96, 0.05, True), (0.975, 0.05, False), (0.975, 0.2, True), (1.1, 0.9, False)],
)
def test_single_samples_need_a_gain_of_three_percent(secs, pvalue, faster):
    assert is_faster([secs], [1.0], pvalue) == faster
