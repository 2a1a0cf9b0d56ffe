"""Where buffers lie in the arena."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tvm_droplet.program.memory import layout_of
from tvm_droplet.program.steps import Argument, Clear, Copy, If, Launch, Once, State, Value


def tensor(size, storage=None):
    return Value.new((size,), "uint8", storage)


@given(st.lists(st.integers(0, 300), min_size=6, max_size=6), st.data())
def test_buffers_that_live_at_once_share_no_byte(sizes, data):
    values = list(map(tensor, sizes))
    uses = data.draw(st.lists(st.lists(st.sampled_from(values), max_size=3), max_size=8))
    offset_of, arena = layout_of([Launch(None, used) for used in uses])
    for at in range(len(uses)):
        before, after = (set(itertools.chain(*part)) for part in (uses[: at + 1], uses[at:]))
        taken = [offset_of[v.buffer] + i for v in before & after for i in range(v.buffer.size)]
        assert len(set(taken)) == len(taken) and max(taken, default=-1) < arena
    assert all(offset % 64 == 0 for offset in offset_of.values())


def test_a_chain_needs_room_for_two():
    values = [tensor(640) for _ in range(9)]
    assert layout_of([Copy(*pair) for pair in itertools.pairwise(values)]).size == 2 * 640


def test_state_keeps_its_place_and_the_mark_comes_first():
    mark, border, later = tensor(1, State()), tensor(64, State()), tensor(64)
    layout = layout_of([Once(mark, [Clear(border)]), Clear(later)])
    assert [layout.offset_of[x.buffer] for x in (mark, border, later)] == [0, 64, 128]


def test_what_the_second_branch_reads_outlives_the_first():
    kept, scratch, result = tensor(64), tensor(64), tensor(64, Argument(1))
    branch = If(tensor(1, Argument(0)), [Copy(scratch, result)], [Copy(kept, result)])
    assert layout_of([Clear(kept), branch]).offset_of == {kept.buffer: 0, scratch.buffer: 64}
