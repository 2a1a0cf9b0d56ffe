import pytest
from random_plans import walk_a_nest

from tvm_droplet.targets.target import resolve_target


@pytest.mark.parametrize("seed", range(24))
def test_its_default_and_a_random_plan_are_right(seed, target):
    narrow = resolve_target("llvm", 3) if seed % 3 else target
    assert not walk_a_nest(seed, narrow, steps=2)
