"""The sizes and the element-wise parts of an attention's formula, for any loops around them."""

import math
from collections.abc import Sequence

from tvm import tirx

from ..loops.code import Code, Tensor, index, shape_of
from ..loops.formulas import Evaluation, Formulas, written
from ..shapes.sizes import Extent, lower_bound

#: Begins with a sequence of the batch and a head.
Place = Sequence[tirx.Expr]


class AttentionParts:
    def __init__(self, formulas: Formulas) -> None:
        self._formulas = formulas
        self._tensors = {name: written(nest) for name, nest in formulas.roles.items()}
        _, query_heads, self.queries, depth = shape_of(self._tensors["queries"])
        #: The batch, and the heads of the keys and values.
        *self.heads, self.keys, width = shape_of(self._tensors["values"])
        self.depth, self.width = int(depth), int(width)
        #: The heads of queries that share one of those.
        self.group = 1 if query_heads == self.heads[1] else int(query_heads // self.heads[1])

    def head_in(self, shared: Place, member: tirx.Expr) -> list[tirx.Expr]:
        """That of the queries, from one of the keys."""
        return [shared[0], shared[1] * self.group + member]

    def value(self, name: str, at: Place) -> tirx.Expr:
        """Of the "queries", "keys" or "values", at a position and a feature."""
        return Evaluation(self._formulas).value(self._tensors[name], at)

    def logit(self, at: Place, score: tirx.Expr) -> tirx.Expr:
        """Of a query and a key: their score after its scale and its mask."""
        evaluation = Evaluation(self._formulas, {self._tensors["scores"]: score})
        return evaluation.value(self._tensors["logits"], at)

    def finish_row(
        self,
        code: Code,
        query: Place,
        scores: Tensor,
        row: tirx.Expr,
        count: Extent | tirx.Expr,
        first: int | tirx.Expr = 0,
    ) -> None:
        """Make logits of the scores of `count` keys from the `first`, and hide the spare lanes."""
        for key in code.in_lanes(count):
            code.store(scores, (row, key), self.logit([*query, first + key], scores[row, key]))
        beyond = code.vector(count)
        code.store(scores, (row, beyond), code.spread(tirx.const(-math.inf, "float32")))

    def factor(self, total: tirx.Expr) -> tirx.Expr:
        """For a query's results, from the sum of its weights."""
        evaluation = Evaluation(self._formulas, {self._tensors["total"]: total})
        factor = evaluation.value(self._tensors["factor"], [0, 0, 0])
        if lower_bound(self.keys) == 0:  # a sum over no keys is 0, and not 0 / 0
            return tirx.Select(index(self.keys) > 0, factor, tirx.const(0, "float32"))
        return factor

    def put(self, code: Code, at: Place, mixed: tirx.Expr, factor: tirx.Expr) -> None:
        """Store the result for a query and a feature, from its weighted sum of values."""
        (sequence, head, query, feature), output = at, self._formulas.output
        known = {self._tensors["mixed"]: mixed, self._tensors["factor"]: factor}
        place = [sequence, query, head, feature]
        code.store(output, place, Evaluation(self._formulas, known).value(output, place))
