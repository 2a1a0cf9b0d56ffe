"""TfIdfVectorizer, for words that are numbers."""

import itertools

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from .node import Node, constant, converts, shape_of


@converts("TfIdfVectorizer")
def _count_grams(node: Node) -> relax.Expr:
    """Every place of a text is compared with every n-gram of the pool."""
    settings, x = node.attributes, node.data
    pool, columns = np.array(settings["pool_int64s"]), np.array(settings["ngram_indexes"])
    texts = node.emit(node.reshape(op.astype(x, "int64"), [-1, shape_of(x)[-1]]))
    weights = np.array(settings.get("weights", np.ones(len(columns))))
    rows, parts = shape_of(texts)[0], []
    limits = itertools.pairwise([*settings["ngram_counts"], len(pool)])
    for length, (first, end) in enumerate(limits, start=1):
        if first == end:
            continue
        grams = pool[first:end].reshape(-1, length)
        is_wanted = settings["min_gram_length"] <= length <= settings["max_gram_length"]
        gaps = range(1, settings["max_skip_count"] + 2 if length > 1 else 2) if is_wanted else ()
        counts = op.zeros([rows, len(grams)], "float32")
        for gap in gaps:
            found = node.builder.emit_te(_matches, texts, constant(grams, "int64"), gap)
            counts = op.add(counts, found)
        parts.append(counts)
    counts = op.concat([*parts, op.zeros([rows, 1], "float32")], 1)
    if settings["mode"] == b"IDF":
        counts = op.minimum(counts, constant(1, "float32"))
    sources = np.full(columns.max() + 1, len(columns))  # the zeros, for a column without a gram
    sources[columns] = np.arange(len(columns))
    result = op.take(counts, constant(sources, "int64"), 1, mode="clip")
    if settings["mode"] != b"TF":
        result = op.multiply(result, constant(np.resize(weights, len(sources)), "float32"))
    return node.reshape(result, [*shape_of(x)[:-1], len(sources)])


def _matches(texts: te.Tensor, grams: te.Tensor, gap: int) -> te.Tensor:
    start, last = te.reduce_axis((0, texts.shape[1]), "start"), texts.shape[1] - 1
    steps = range(int(grams.shape[1]))

    def count(row: tirx.Var, gram: tirx.Var) -> tirx.Expr:
        words = (
            texts[row, tirx.min(start + step * gap, last)] == grams[gram, step] for step in steps
        )
        return te.sum(tirx.all(start + steps[-1] * gap <= last, *words).astype("float32"), start)

    return te.compute((texts.shape[0], grams.shape[0]), count, name="matches")
