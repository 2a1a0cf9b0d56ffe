"""Which of a probe's changes helped, and when tuning has stopped paying."""

import numpy as np

from tvm_droplet.scheduler.plateau import Plateau
from tvm_droplet.search.whole_model import helpful


def rounds(*secs, seed):
    return np.array(secs) * np.random.default_rng(seed).normal(1, 0.02, (12, len(secs)))


def test_a_site_is_judged_by_all_kernels_that_share_its_nodes():
    origins = {"fused": {"b"}, "slower": {"c"}, "the same": {"d"}}
    centre, probe = [["a"], ["b"], ["c"], ["d"]], [["a", "b"], ["c"], ["c"], ["d"]]
    # Each of the kernels of "c" is faster than the one before, and that of "b" is slower.
    times = rounds(5, 5, 6, 9, seed=0), rounds(8, 4, 4, 9, seed=1)
    assert helpful(origins, [centre, probe], times) == ["fused"]


def test_one_stalled_round_is_no_gain():
    before, after = rounds(5, seed=0), rounds(5, seed=0)
    before[3] *= 10
    assert helpful({"site": {"a"}}, [[["a"]], [["a"]]], (before, after)) == []


def test_a_plateau_needs_a_third_of_the_time_without_gain():
    plateau, reached = Plateau(), []
    for second in range(1, 200):
        plateau.record(1.0, 0.002 * (second <= 100))
        reached += [second] * plateau.is_reached
    assert 145 <= reached[0] <= 150
