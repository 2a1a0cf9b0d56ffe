"""Move a loop whose steps are independent into the loops that must stay in order.

Around them it could only be shared among the cores. Inside them it can fill vectors too, so it
moves where its steps store to neighbouring elements, as the columns of a triangular solve do.
"""

from dataclasses import replace

from ..loop_nest import uses
from .affine import Loop, key, linear
from .statements import Statement, shared_loops


def sunk(statements: list[Statement], depth: int) -> list[Statement] | None:
    """With the loop at `depth`, which must carry no dependence among them, inside the next."""
    if len(shared := shared_loops(statements)) < depth + 2:
        return None
    loop, inner = shared[depth : depth + 2]
    if not (loop.hull and inner.hull) or uses([inner.start, inner.end], loop.var):
        return None
    if not _is_along_rows(statements, loop) or _is_along_rows(statements, inner):
        return None
    return [
        replace(x, loops=(*shared[:depth], inner, loop, *x.loops[depth + 2 :])) for x in statements
    ]


def _is_along_rows(statements: list[Statement], loop: Loop) -> bool:
    lasts = (linear(x.place.indices[-1]) if x.place.indices else None for x in statements)
    return all(form is not None and form.get(key(loop)) == 1 for form in lasts)
