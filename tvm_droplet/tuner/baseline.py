"""Time each task's default schedule against its best record, so that tuning cannot do harm.

This follows the search, which would otherwise start its descents from a schedule without tiles.
"""

from collections.abc import Sequence

from tvm.s_tir import meta_schedule as ms

from ..layers.default import default_schedule
from ..search.batch import as_candidate
from ..workdir.database import best_secs
from ..workdir.trial_log import DEFAULT_SCHEDULE
from .recorder import Recorder


def challenge(recorder: Recorder, contexts: Sequence[ms.TuneContext]) -> None:
    """It becomes a record if it wins. Later records have to beat that, so once is enough."""
    directory = recorder.directory
    for context in contexts:
        best = best_secs(directory.database, context.mod)
        if best and directory.log_of(context.mod).default_secs is None:
            candidate = as_candidate(default_schedule(context.mod["main"], context.target))
            recorder.retime(context, [candidate], best, DEFAULT_SCHEDULE, log_losers=True)
