"""The descent over arithmetics, on made-up layers whose errors add up in squares."""

import itertools
import math

import numpy as np
import pytest

from tvm_droplet.experience.mixtures import Mixtures
from tvm_droplet.search.mixtures import MixtureDescent, fastest, needed_tolerance

NAMES, LAYERS = ["int16", "int8"], "abcdef"


class World:
    def __init__(self, seed):
        rng, self.measured, self.probed = np.random.default_rng(seed), [], []
        secs, harm = rng.uniform(1, 3, 6), rng.lognormal(0, 1, 6)
        savings = {
            x: dict(zip(LAYERS, secs * n, strict=True))
            for x, n in zip(NAMES, (0.5, 0.75), strict=True)
        }
        self.record = Mixtures(secs=secs.sum(), savings=savings)
        self.alone = {
            x: dict(zip(LAYERS, harm * n, strict=True))
            for x, n in zip(NAMES, (1e-4, 1e-2), strict=True)
        }

    def error(self, mixture):
        return math.hypot(*(self.alone[name][layer] for layer, name in mixture.items()))

    def errors(self, mixture):
        self.measured.append(mixture)
        return [self.error(mixture)] * 12

    def descend(self, tolerance, allowed=NAMES, progress=lambda: 0):
        def rough(mixture):
            self.probed.append(list(mixture.items()))
            return self.error(mixture)

        descent = MixtureDescent(self.record, allowed, tolerance, self.errors, rough, progress)
        descent.run()
        descent.survey()
        return fastest(self.record, tolerance, allowed)


@pytest.mark.parametrize("tolerance", [3e-4, 1e-2, 3e-2, 0.9])
@pytest.mark.parametrize("seed", range(3))
def test_it_comes_near_the_best_of_all_mixtures(seed, tolerance):
    world = World(seed)
    every = (
        {layer: name for layer, name in zip(LAYERS, names, strict=True) if name}
        for names in itertools.product(["", *NAMES], repeat=6)
    )
    fitting = (x for x in every if needed_tolerance([world.error(x)] * 12) <= tolerance)
    best, found = min(map(world.record.secs_of, fitting)), world.descend(tolerance).mixture
    assert world.error(found) < tolerance
    assert world.record.secs_of(found) < 1.1 * best


def test_a_second_run_measures_nothing_and_a_tighter_one_no_layer_twice():
    world = World(0)
    first, count = world.descend(3e-2), len(world.measured)
    assert world.descend(3e-2) == first and len(world.measured) == count
    assert max(world.descend(1e-2).errors) < 1e-2
    assert sorted(world.probed) == [[(layer, "int8")] for layer in LAYERS]


def test_a_step_that_is_not_faster_or_not_allowed_is_not_taken():
    world = World(0)
    del world.record.savings["int16"]["c"]
    assert world.descend(0.9, ["int16"]).mixture == dict.fromkeys("abdef", "int16")


def test_without_time_it_still_tries_each_arithmetic_alone():
    world = World(0)
    assert world.descend(1e-2, progress=lambda: 1).mixture == dict.fromkeys(LAYERS, "int16")
    assert len(world.measured) == len(NAMES)


@pytest.mark.parametrize("spread", [0.05, 0.2, 0.4])
def test_fresh_inputs_seldom_pass_the_needed_tolerance(spread):
    errors = np.random.default_rng(0).lognormal(-7, spread, (1000, 13))
    assert np.mean([fresh > needed_tolerance(seen) for fresh, *seen in errors]) < 0.01
