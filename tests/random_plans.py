"""Walk at random among the plans of awkward kernels, and check each against the unscheduled one.

Usage: python tests/random_plans.py FIRST_SEED COUNT [nests]

With the last word, each seed draws a kernel of `random_nests`.
"""

import functools
import sys
import tempfile

import numpy as np
import tvm
from random_nests import nest_of, source_of
from support import gather, matmul
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.frontend.as_written import tunable
from tvm_droplet.loops.loop_nest import can_partition
from tvm_droplet.loops.nests.notes import noted
from tvm_droplet.loops.nests.options import options_of
from tvm_droplet.loops.nests.stages import Nest
from tvm_droplet.loops.plans.stages import stages_of
from tvm_droplet.program.finishing import finished
from tvm_droplet.program.pipeline import pipeline_for
from tvm_droplet.search.nests import NestSubspace
from tvm_droplet.search.plans.sketch import PlanSketch
from tvm_droplet.search.plans.subspace import PlanSubspace
from tvm_droplet.verify.unscheduled import UnscheduledKernel
from tvm_droplet.zoo.kernels import make_kernel


def of_topi(operator, *shapes, weights=(), dtype="float32"):
    """With 64-bit indices, as the kernels of a model have."""
    inputs = [
        te.placeholder([tvm.tirx.const(n, "int64") for n in shape], dtype, name=f"x{position}")
        for position, shape in enumerate(shapes)
    ]
    func = te.create_prim_func([*inputs, operator(*inputs)], "int64")
    return func.with_attr("layout_free_buffers", list(weights))


def built_in(spec):
    return lambda size=37: make_kernel(spec.format(n=size))


def layer(operator, *shapes, **options):
    def make(size=37):
        sized = [[size if n is None else n for n in shape] for shape in shapes]
        return of_topi(operator, *sized, **options)

    return make


def convolution(groups):
    return lambda x, w: topi.nn.relu(topi.nn.group_conv2d_nhwc(x, w, 1, 1, 1, groups))


# Each takes a size, which is mostly a prime.
KERNELS = {
    "matmul": built_in("matmul:m=23,k=48,n={n}"),
    "transposed": lambda size=37: matmul(size, 32, 20),
    "bytes": lambda size=37: matmul(9, 32, size, "uint8", "int8", "int32"),
    "NCHW": built_in("conv2d_relu:channels=4,size=13,filters={n},stride=2"),
    "depthwise": built_in("depthwise:channels=3,size={n},window=3,stride=1"),
    "blur": built_in("blur:height=21,width={n},window=3"),
    "softmax": built_in("softmax:rows=10,columns={n}"),
    "norm": built_in("layer_norm:rows={n},columns=96"),
    "gather": lambda size=37: gather(16, size, 6),
    "NHWC": layer(convolution(1), (1, 7, 9, 3), (3, 3, 3, None), weights=[1]),
    "grouped": layer(convolution(2), (1, 5, None, 8), (3, 3, 4, 40), weights=[1]),
    "reshaped": layer(lambda a, b: topi.transpose(topi.matmul(a, b)), (12, 8), (8, None)),
    "colour sums": layer(lambda x: topi.sum(x, (0, 1)), (16, None, 3)),
    "colours": layer(lambda x, gain: x * gain, (5, None, 3), (3,)),
    "padded sums": layer(lambda x: topi.nn.pad(topi.sum(x, 2), (1, 1)), (19, None, 3)),
    "mirrored sums": layer(lambda x: topi.flip(topi.sum(x, 0), 1), (5, 12, None)),
    "one sum": layer(topi.sum, (6, None)),
    "centred": layer(lambda x: x - topi.max(x, 0, keepdims=True), (20, None)),
    "doubles": layer(lambda x: topi.sum(x * x, 1), (None, 40), dtype="float64"),
}


class Planned:
    def __init__(self, func, target):
        self.mod, self._target = as_workload(func), target
        stages, cpu = stages_of(self.mod), Cpu.of(target)
        self.subspace = PlanSubspace(stages, cpu, can_partition(self.mod["main"], narrowing=True))
        self._sketch = PlanSketch(self.mod, stages, cpu)

    def replay(self, plan):
        return self._sketch.replay(plan, ms.Postproc.create("llvm"), 1)

    def fault(self, plan):
        """After the round trip through a record, which a TVM without this package must replay."""
        with tempfile.TemporaryDirectory() as folder:
            database = ms.database.JSONDatabase(work_dir=folder)
            workload, trace = database.commit_workload(self.mod), self.replay(plan).trace
            database.commit_tuning_record(ms.database.TuningRecord(trace, workload, [1.0]))
            stored = ms.database.JSONDatabase(work_dir=folder)
            schedule = stored.query_schedule(self.mod, self._target, "main")
        kernel, reference = self._unscheduled
        kernel.module = tvm.tirx.build(finished(schedule.mod, self._target), self._target)
        return reference.mismatch(kernel.run(reference.inputs))

    @functools.cached_property
    def _unscheduled(self):
        kernel = UnscheduledKernel(self.mod)
        return kernel, kernel.reference({})


def walk(name, target, seed, steps, size=37):
    """The faults along one walk, and how many plans it has checked."""
    planned, rng = Planned(KERNELS[name](size), target), np.random.default_rng(seed)
    plan, faults, checked = planned.subspace.fitted(rng), [], 0
    for _ in range(steps):
        if planned.replay(plan):
            checked += 1
            try:
                fault = planned.fault(plan)
            except RuntimeError as error:
                fault = f"does not build: {str(error)[-120:]}"
            faults += [f"{name}, size {size}: {fault}: {plan}"] * bool(fault)
        for _ in range(3):
            moves = list(planned.subspace.moves(plan, 1, {})) or [plan]
            plan = moves[rng.integers(len(moves))]
    return faults, checked


def walk_a_nest(seed, target, steps=3):
    """The faults of its default and along one walk. Its plans are valid, so all are checked."""
    mod, cpu = as_workload(tunable(nest_of(seed))), Cpu.of(target)
    subspace, rng = NestSubspace(Nest.of(mod["main"]), cpu), np.random.default_rng(seed)
    kernel = UnscheduledKernel(mod, '{"kind": "llvm", "opt-level": 0}')
    draw = rng.integers
    given = {
        x.name: draw(x.index_limit or 1000, size=x.shape, dtype=x.dtype) for x in kernel.parameters
    }
    expected, plan, faults = kernel.run(given), subspace.example, []
    for _ in range(steps):
        built = finished(noted(mod, plan, cpu).mod, target)
        kernel.module = tvm.tirx.build(built, target, pipeline_for(target))
        if not all(map(np.array_equal, kernel.run(given), expected)):
            faults.append(f"seed {seed}: {plan}\n{source_of(seed)}")
        plan = tuple(_wandered(options, rng) for options in options_of(Nest.of(mod["main"]), cpu))
    return faults


def _wandered(options, rng):
    """Also to where the search would not go, since the model expects a loss."""
    plan = options.favourites[rng.integers(len(options.favourites))]
    for _ in range(rng.integers(5)):
        near = options.neighbours(plan, 1) or [plan]
        plan = near[rng.integers(len(near))]
    return plan


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        if sys.argv[3:]:
            found = walk_a_nest(number, tvm_droplet.host_target())
            print(*found or [f"seed {number}: right"], sep="\n", flush=True)
        for kernel in () if sys.argv[3:] else KERNELS:
            sized = int(np.random.default_rng(number).choice([8, 17, 32, 37, 48, 67, 100]))
            found, tried = walk(kernel, tvm_droplet.host_target(), number, 6, sized)
            print(
                f"seed {number}, {kernel}: {tried} of 6 plans are valid",
                *found,
                sep="\n  ",
                flush=True,
            )
