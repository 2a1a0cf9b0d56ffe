"""Many layers descend at once, on a made-up machine whose readings are noisy."""

import numpy as np
import pytest

from tvm_droplet.cpu.cpu import Habits
from tvm_droplet.experience.belief import Belief
from tvm_droplet.experience.experience import Experience
from tvm_droplet.experience.habits import correct_habits
from tvm_droplet.experience.likeness import Likeness
from tvm_droplet.layers.knob import CountKnob, Knob, switch
from tvm_droplet.search.joint import JointDescent, LayerDescent

KNOBS = [
    CountKnob("blocks", [1, 2, 4, 8, 16], 4),
    Knob("unroll", [1, 2, 4], 2),
    switch("copy", False),
    switch("prefetch", True),
    switch("stream", False, "prefetch"),
]
DEFAULT = tuple(knob.default for knob in KNOBS)


def make_layers(count, first=0):
    likenesses = (Likeness(str(n), ("layer",), (64 + 8 * n, 196, 256)) for n in range(first, count))
    return [LayerDescent(KNOBS, likeness, DEFAULT, secs=1.0) for likeness in likenesses]


def harmful_prefetch(_, settings):
    return (1.3 if settings["prefetch"] else 1.0) * (1.05 if settings["copy"] else 1.0)


def run(descent, secs, heats, *, noise=0.1, pairs=16, most_new=12, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(heats):
        gains = {}
        for rival in descent.ask(3, most_new):
            layer = rival.layer
            old, new = (secs(layer, layer.settings(x)) for x in (layer.centre, rival.values))
            gains[rival] = list(np.log(old / new) + rng.normal(0, noise, pairs))
        descent.move(descent.tell(gains))


@pytest.mark.parametrize("seed", range(3))
def test_what_a_few_layers_find_reaches_all_in_few_trials(seed):
    layers = make_layers(24)
    run(JointDescent(layers, Experience()), harmful_prefetch, heats=4, seed=seed)
    assert not any(layer.settings(layer.centre)["prefetch"] for layer in layers)
    assert sum(len(layer.built - {DEFAULT}) for layer in layers) <= 2 * len(layers)


def test_a_move_that_has_won_is_the_first_that_a_new_layer_tries():
    experience = Experience()
    run(JointDescent(make_layers(2), experience), harmful_prefetch, heats=3)
    (rival,) = JointDescent(make_layers(3, first=2), experience).ask(1, 1)
    assert rival.kind == "prefetch: True to False"


def test_a_layer_that_differs_from_its_relatives_keeps_its_own_best():
    layers = make_layers(12)

    def secs(layer, settings):
        return harmful_prefetch(layer, settings) ** (-1 if layer is layers[5] else 1)

    run(JointDescent(layers, Experience()), secs, heats=5)
    assert [layer.settings(layer.centre)["prefetch"] for layer in layers] == [
        n == 5 for n in range(12)
    ]


def test_noise_alone_costs_hardly_anything():
    layers = make_layers(20)

    def secs(_, settings):
        return 1.02 ** sum(a != b for a, b in zip(settings.values(), DEFAULT, strict=True))

    run(JointDescent(layers, Experience()), secs, heats=10, noise=0.15)
    assert np.mean([secs(layer, layer.settings(layer.centre)) for layer in layers]) < 1.004


def test_a_move_on_lucky_readings_is_taken_back():
    (layer,) = make_layers(1)
    descent = JointDescent([layer], Experience(), kinds={"copy: False to True"})
    descent.move(descent.tell({descent.ask(1, 1)[0]: [0.06, 0.04] * 4}))
    assert layer.centre != DEFAULT
    descent.kinds = {"copy: True to False"}
    run(descent, harmful_prefetch, heats=3, noise=0.02)
    assert layer.centre == DEFAULT


def test_a_rival_that_has_failed_or_changes_nothing_is_not_offered():
    (layer,) = make_layers(1)
    descent = JointDescent([layer], Experience())
    layer.centre = (4, 2, False, False, False)
    rivals = descent.ask(99, 99)
    assert len(rivals) == 4 + 2 + 1 + 1, "streaming needs a prefetch"
    descent.tell({rivals[0]: None})
    assert {x.values for x in descent.ask(99, 99)} == {x.values for x in rivals[1:]}


def test_a_gain_in_all_layers_corrects_a_habit_once():
    def secs(layer, settings):
        return harmful_prefetch(layer, settings) * (0.9 if settings["blocks"] < 4 else 1)

    experience = Experience()
    run(JointDescent(make_layers(8), experience), secs, heats=1, noise=0.02, most_new=99)
    run(JointDescent(make_layers(8), experience), secs, heats=1, noise=0.02, most_new=99)
    for _ in range(2):
        correct_habits(experience)
        assert experience.habits == Habits(prefetches=False, room=1.5)


def test_one_stalled_reading_decides_nothing():
    belief = Belief.from_pairs([0.001, -0.002, 0.0, 0.002, -0.001, 0.0, 0.001, 3.0])
    assert abs(belief.gain) < 0.002 and not belief.is_above(0.0, 1.0)
