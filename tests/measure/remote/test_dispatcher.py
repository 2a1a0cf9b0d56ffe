"""A batch on several made-up servers. A kernel here is its true time."""

import math
import statistics
from concurrent.futures import Future

import pytest

from tvm_droplet.measure.contest import Contest
from tvm_droplet.measure.errors import NotMeasured
from tvm_droplet.measure.remote.dispatcher import KILLED_A_SERVER, Dispatcher, ServerLost


class Board:
    def __init__(self, slowdown=1, dies_of=()):
        self.slowdown, self.dies_of, self.ran = slowdown, dies_of, []

    def sample(self, kernel):
        self.ran.append(kernel)
        if kernel in self.dies_of:
            raise ServerLost(kernel)
        return kernel * self.slowdown

    def probe(self, kernel, limit_secs=math.inf):
        return self.sample(kernel)

    def check(self, kernel):
        self.sample(kernel)


class InTurn:
    def __init__(self, *boards):
        self.boards = list(boards)

    @property
    def live(self):
        return len(self.boards)

    def submit(self, job, *, risky=False):
        future = Future()
        if self.live <= risky:
            future.set_exception(NotMeasured("not measured"))
            return future
        board = self.boards.pop(0)
        try:
            future.set_result(job(board))
            self.boards.append(board)
        except ServerLost as loss:
            future.set_exception(loss)
        return future


KERNELS = [0.010, 0.012, 0.008, 0.020, 0.007, 0.009, 0.030, 0.011]


def test_a_slow_board_changes_no_stored_time():
    contest, boards = Contest(None), [Board(), Board(slowdown=7), Board(slowdown=3)]
    outcomes = Dispatcher(InTurn(*boards), contest, KERNELS).run()
    assert [statistics.fmean(outcome.secs) for outcome in outcomes] == pytest.approx(KERNELS)
    assert contest.best == min(KERNELS)
    assert all(board.ran for board in boards)


def test_a_server_that_dies_of_itself_costs_a_retry():
    servers = InTurn(Board(), Board(dies_of=KERNELS), Board())
    outcomes = Dispatcher(servers, Contest(None), KERNELS).run()
    assert servers.live == 2
    assert [outcome.error for outcome in outcomes] == [None] * len(KERNELS)


@pytest.mark.parametrize(("boards", "left"), [(5, 3), (3, 1), (2, 1)])
def test_a_killer_is_retried_once_and_never_on_the_last_server(boards, left):
    killer = KERNELS[3]
    servers = InTurn(*(Board(dies_of=[killer]) for _ in range(boards)))
    outcomes = Dispatcher(servers, Contest(None), KERNELS).run()
    assert servers.live == left
    assert [o.error and str(o.error) for o in outcomes] == [
        KILLED_A_SERVER if k == killer else None for k in KERNELS
    ]


def test_without_servers_the_innocent_stay_unmeasured():
    outcomes = Dispatcher(InTurn(Board(dies_of=KERNELS[:1])), Contest(None), KERNELS).run()
    assert [str(o.error) for o in outcomes] == [KILLED_A_SERVER] + ["not measured"] * 7
