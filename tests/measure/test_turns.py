"""Rounds and blocks, on a clock that only the sides move."""

from types import SimpleNamespace

import pytest

from tvm_droplet.measure import turns
from tvm_droplet.measure.turns import in_turns, take_turns


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(now=0.0, calls=[])

    def side(name, *secs):
        """Its calls take these times, and the last from then on."""

        def call():
            taken = secs[min(state.calls.count(name), len(secs) - 1)]
            state.calls.append(name)
            state.now += taken
            return taken

        return call

    state.side = side
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


def test_every_second_round_runs_backwards(machine):
    readings = take_turns({"a": machine.side("a", 1, 2, 3), "b": machine.side("b", 4)}, 3)
    assert "".join(machine.calls) == "abbaab"
    assert readings == {"a": [1, 2, 3], "b": [4, 4, 4]}


def test_rounds_go_on_until_the_time_is_up_and_the_readings_are_settled(machine):
    assert take_turns({"a": machine.side("a", 2)}, 1, secs=5) == {"a": [2, 2, 2]}
    sides = {"b": machine.side("b", 9, 8, 7, 6, 5)}
    assert take_turns(sides, 1, is_settled=lambda x: x["b"][-1] < 7) == {"b": [9, 8, 7, 6]}


def test_a_block_drops_its_cold_call_and_lasts_its_time(machine):
    sides = {"slow": machine.side("slow", 100, 30, 20, 10), "quick": machine.side("quick", 100, 1)}
    assert in_turns(sides, 1, block_secs=8) == {"slow": 20, "quick": 1}
    assert [machine.calls.count(name) for name in sides] == [1 + 3, 1 + 8]
