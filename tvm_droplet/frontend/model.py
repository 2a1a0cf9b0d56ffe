"""A model as every step after the front end takes it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import tvm

from ..runtime.tensors import TensorSpec
from ..verify.reference import Reference, Run


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    name: str
    mod: tvm.IRModule
    inputs: tuple[TensorSpec, ...]
    #: Another implementation, which gives the right outputs for any inputs.
    run: Run
    #: What it gave for the user's inputs, or for seeded ones.
    reference: Reference
    #: Each node as a model of its own, to find the one that is compiled wrongly.
    nodes: Callable[[], Iterable["Model"]] = tuple
