"""Seeded small ONNX graphs, whose libraries are compared with ONNX Runtime on unseen inputs.

Usage: python tests/random_graphs.py FIRST_SEED COUNT [--ranged]

The comparison shares nothing with the package's own check.
"""

import math
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as ONNX Runtime loads

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tvm_droplet
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 33)
MOST_ELEMENTS = 20_000
WIDTHS = range(24, 71)
STEPS = []


class Graph:
    """A chain of nodes. `is_exact` holds until one rounds: only then may a step compare values."""

    def __init__(self, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs = [], {}, {}
        self.shape = [self.pick(*SIZES) for _ in range(self.pick(1, 2, 3, 4, 4))]
        while math.prod(self.shape) > MOST_ELEMENTS // 4:
            self.shape[self.axis()] = self.pick(1, 2, 3)
        self.last, self.is_exact, self.keeps_nan = self.input(self.shape), True, True

    def pick(self, *options):
        return self.random.choice(options)

    def axis(self):
        return self.random.randrange(-len(self.shape), len(self.shape))

    def input(self, shape, limit=None):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = list(shape), limit
        return name

    def constant(self, values, dtype="int64"):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def weights(self, *shape):
        return self.constant(self.values.normal(size=shape), "float32")

    def node(self, operator, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names[0]

    def then(self, operator, *others, **attributes):
        self.last = self.node(operator, self.last, *others, **attributes)

    def model(self):
        inputs = [
            helper.make_tensor_value_info(n, TensorProto.INT64 if limit else TensorProto.FLOAT, s)
            for n, (s, limit) in self.inputs.items()
        ]
        output = helper.make_tensor_value_info(self.last, TensorProto.FLOAT, None)
        constants = [numpy_helper.from_array(v, name) for name, v in self.constants.items()]
        graph = helper.make_graph(self.nodes, "random", inputs, [output], constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def feeds(self, change):
        width = self.random.choice(WIDTHS)
        shapes = {
            name: ([width if size == "width" else size for size in shape], limit)
            for name, (shape, limit) in self.inputs.items()
        }
        return {
            name: self.values.integers(-limit, limit, shape)
            if limit
            else np.asarray(change(self.values.normal(size=shape)), "float32")
            for name, (shape, limit) in shapes.items()
        }


def step(*, rounds=True, compares=False, ranks=(1, 2, 3, 4), keeps_nan=True):
    def register(function):
        STEPS.append((function, rounds, compares, ranks, keeps_nan))

    return register


@step()
def activation(g):
    smooth = "Sigmoid", "Tanh", "Erf", "Softplus", "Softsign", "HardSwish", "Gelu", "Selu", "Mish"
    sloped = "LeakyRelu", "Elu", "HardSigmoid"
    operator = g.pick(*smooth, *sloped)
    g.then(operator, **({"alpha": g.pick(0.1, 0.5, 1.5)} if operator in sloped else {}))


@step(rounds=False)
def limit(g):
    bounds = [g.constant(v, "float32") for v in sorted(g.values.normal(size=2))]
    operator = g.pick("Relu", "Abs", "Neg", "Clip")
    g.then(operator, *(bounds[: g.pick(1, 2)] if operator == "Clip" else ()))


@step()
def arithmetic(g):
    shape = [g.pick(size, size, 1) for size in g.shape][g.pick(0, 0, 1) :]
    g.then(
        g.pick("Add", "Sub", "Mul", "Max", "Min"), g.pick(g.input, lambda s: g.weights(*s))(shape)
    )


@step(rounds=False, compares=True, keeps_nan=False)
def staircase(g):
    operator = g.pick("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "Mod", "Hardmax")
    if operator == "Mod":
        g.then("Mod", g.constant(g.pick(0.3, -2.0, 1e-3), "float32"), fmod=1)
    else:
        g.then(operator, **({"axis": g.axis()} if operator == "Hardmax" else {}))


@step(rounds=False, compares=True, keeps_nan=False)
def place(g):
    axis = g.axis()
    g.then(g.pick("ArgMax", "ArgMin"), axis=axis, select_last_index=g.pick(0, 1))
    g.then("Cast", to=TensorProto.FLOAT)
    g.shape[axis] = 1


@step(keeps_nan=False)
def reduction(g):
    axes = sorted({g.axis() % len(g.shape) for _ in range(2)})
    g.then("Reduce" + g.pick("Sum", "Mean", "Max", "Min", "L1", "L2"), g.constant(axes))
    g.shape = [1 if i in axes else size for i, size in enumerate(g.shape)]


@step(keeps_nan=False)
def softmax(g):
    g.then(g.pick("Softmax", "LogSoftmax"), axis=g.axis())


@step(ranks=(3, 4), compares=True, keeps_nan=False)
def norm(g):
    """On exact values only, for it magnifies the rounding in nearly equal ones."""
    channels, epsilon = g.shape[1], g.pick(1e-2, 1e-1)
    kind = g.pick("Layer", "Instance", "Group")
    if kind == "Layer":
        axis = g.axis()
        g.then("LayerNormalization", g.weights(*g.shape[axis:]), axis=axis, epsilon=epsilon)
        return
    groups = g.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    more = {"num_groups": groups} if kind == "Group" else {}
    g.then(kind + "Normalization", g.weights(channels), g.weights(channels), epsilon=1.0, **more)


@step(ranks=(2, 3, 4))
def product(g):
    depth, g.shape[-1] = g.shape[-1], g.pick(*SIZES)
    g.then("MatMul", g.pick(g.input, lambda s: g.weights(*s))([depth, g.shape[-1]]))


def window(g, dilations):
    kernel = [g.pick(*(k for k in (1, 2, 3, 3) if k <= size)) for size in g.shape[2:]]
    pads = [g.random.randrange(k) for k in kernel * 2]
    gaps = [
        g.pick(*dilations) if 2 * k <= n else 1 for k, n in zip(kernel, g.shape[2:], strict=True)
    ]
    strides = [g.pick(1, 1, 2) for _ in kernel]
    for i, size in enumerate(kernel):
        reach = g.shape[2 + i] + pads[i] + pads[i + len(kernel)] - (size - 1) * gaps[i] - 1
        g.shape[2 + i] = reach // strides[i] + 1
    return {"kernel_shape": kernel, "pads": pads, "strides": strides, "dilations": gaps}


@step(ranks=(3, 4), keeps_nan=False)
def convolution(g):
    channels, settings = g.shape[1], window(g, (1, 1, 2))
    groups = g.pick(1, 1, channels)
    g.shape[1] = filters = g.pick(3, 8, 16) if groups == 1 else channels
    weights = g.weights(filters, channels // groups, *settings["kernel_shape"])
    g.then("Conv", weights, *[g.weights(filters)][: g.pick(0, 1)], group=groups, **settings)


@step(ranks=(3, 4), keeps_nan=False)
def pooling(g):
    more = g.pick({}, {"count_include_pad": 0}, {"count_include_pad": 1})
    g.then("AveragePool" if more else "MaxPool", **window(g, (1,)), **more)


@step(rounds=False)
def transpose(g):
    order = g.random.sample(range(len(g.shape)), len(g.shape))
    g.then("Transpose", perm=order)
    g.shape = [g.shape[i] for i in order]


@step(rounds=False, ranks=(2, 3, 4))
def flatten(g):
    g.shape = [g.shape[0] * g.shape[1], *g.shape[2:]]
    g.then("Reshape", g.constant([-1, *g.shape[1:]]))


@step(rounds=False)
def strided_slice(g):
    axis, stride = g.axis(), g.pick(1, 2, -1, -3)
    start, end = g.random.randrange(g.shape[axis]), 10**6 if stride > 0 else -(10**6)
    g.then("Slice", *(g.constant([v]) for v in (start, end, axis, stride)))
    g.shape[axis] = len(range(g.shape[axis])[start:end:stride])


@step(rounds=False)
def pad(g):
    mode = g.pick("constant", "edge", "reflect")
    pads = [min(g.pick(0, 1, 2), size - 1) for size in g.shape * 2]
    g.then("Pad", g.constant(pads), mode=mode)
    g.shape = [size + pads[i] + pads[i + len(g.shape)] for i, size in enumerate(g.shape)]


@step(rounds=False)
def concat(g):
    axis, other = g.axis(), list(g.shape)
    other[axis] = g.pick(1, 3, 8)
    g.then("Concat", g.input(other), axis=axis)
    g.shape[axis] += other[axis]


@step(rounds=False)
def gather(g):
    axis, operator = g.axis(), g.pick("Gather", "GatherElements")
    length, g.shape[axis] = g.shape[axis], g.pick(1, 4, 9)
    indices = g.input([g.shape[axis]] if operator == "Gather" else g.shape, length)
    g.then(operator, indices, axis=axis)


@step()
def running_sum(g):
    g.then("CumSum", g.constant(g.axis()), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


@step(compares=True, keeps_nan=False)
def branch(g):
    def side(operator):
        name = f"{operator}{len(g.nodes)}"
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(operator, [g.last], [name])], name, [], [output])

    is_high = g.node("Greater", g.node("ReduceMax", g.last, keepdims=0), g.constant(5, "float32"))
    g.last = g.node("If", is_high, then_branch=side("Tanh"), else_branch=side("Neg"))


def random_graph(seed):
    g = Graph(seed)
    for _ in range(g.pick(1, 2, 3, 4, 5)):
        fits = [s for s in STEPS if len(g.shape) in s[3] and (g.is_exact or not s[2])]
        function, rounds, _, _, keeps_nan = g.pick(*fits)
        function(g)
        g.is_exact, g.keeps_nan = g.is_exact and not rounds, g.keeps_nan and keeps_nan
        if math.prod(g.shape) > MOST_ELEMENTS:
            break
    return g


def transposed_convolution(g):
    kernel, strides = ([g.pick(1, 2, 3, 4) for _ in g.shape[2:]] for _ in range(2))
    pads = [g.random.randrange(k) // 2 for k in kernel * 2]
    channels, g.shape[1] = g.shape[1], g.pick(1, 3, 8)
    g.then("ConvTranspose", g.weights(channels, g.shape[1], *kernel), strides=strides, pads=pads)
    for i, size in enumerate(kernel):
        g.shape[2 + i] = (g.shape[2 + i] - 1) * strides[i] + size - pads[i] - pads[i + len(kernel)]


def attend_to_itself(g):
    """A product along the range, and one whose rows and columns both have it."""
    order = [*range(len(g.shape) - 2), len(g.shape) - 1, len(g.shape) - 2]
    small = g.node("Tanh", g.last)
    scores = g.node("MatMul", g.node("Transpose", small, perm=order), small)
    g.then("MatMul", g.node("Softmax", scores))


def ranged_graph(seed):
    """The last axis of its input has a range. `shape` follows the least of those sizes."""
    g = Graph(seed)
    g.shape = [g.pick(1, 2), g.pick(1, 3, 8), *[g.pick(2, 5)][: g.pick(0, 1)], WIDTHS[0]]
    g.inputs[g.last], g.keeps_nan = ([*g.shape[:-1], "width"], None), False
    named = {function.__name__: function for function, *_ in STEPS}
    sliding = named["convolution"], named["pooling"]
    others = named["activation"], named["softmax"], named["pad"], named["running_sum"]
    g.pick(*sliding)(g)
    for _ in range(g.pick(1, 2, 3)):
        g.pick(*sliding, *others, transposed_convolution, attend_to_itself, attend_to_itself)(g)
        if math.prod(g.shape) > MOST_ELEMENTS // 4:
            break
    return g


def assert_right(seed, folder, draw=random_graph):
    g, target = draw(seed), tvm_droplet.host_target(threads=1)
    model, path = g.model(), Path(folder, "random.so")
    shapes = {"width": WIDTHS} if draw is ranged_graph else None
    export(read_workload(model, target, shapes=shapes), None, TargetMachine(target), path, {})
    library, options = tvm_droplet.load(path), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    changes = [lambda x: x, lambda x: 10 * x, lambda x: x + 5, np.rint, lambda x: 0 * x]
    if g.keeps_nan:
        changes.append(lambda x: np.where(x > 1.5, np.nan, x))
    for feeds in map(g.feeds, changes):
        (ours,), (theirs,) = library.run(feeds), session.run(None, feeds)
        margin = 2e-4 * max(np.nanmax(np.abs(theirs), initial=0), 0.1)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=margin, strict=True)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    draw = ranged_graph if "--ranged" in sys.argv else random_graph
    verdicts = Counter()
    for seed in range(first, first + count):
        operators = [node.op_type for node in draw(seed).nodes]
        try:
            with tempfile.TemporaryDirectory() as folder:
                assert_right(seed, folder, draw)
            verdicts["right"] += 1
        except (AssertionError, tvm_droplet.InputError, tvm_droplet.TuningError) as error:
            verdict = "wrong" if isinstance(error, AssertionError) else "refused"
            verdicts[verdict] += 1
            print(seed, verdict, operators, " ".join(str(error).split())[:300], flush=True)
    print(dict(verdicts))
    sys.exit(verdicts["wrong"] > 0)
