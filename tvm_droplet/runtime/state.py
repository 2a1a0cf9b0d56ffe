"""What a library remembers between the calls of one conversation or stream."""

import ctypes
import operator
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, runtime_checkable

import numpy as np

from ..errors import InputError
from .dimensions import Sizes
from .tensors import TensorSpec

#: Arrays by their positions among a model's inputs, or among its outputs.
Placed = Mapping[int, np.ndarray]


class Plan(NamedTuple):
    """The tensors of a call with a state, at its sizes. Most steps are like the one before."""

    key: Hashable | None  # equal for calls that it serves too
    sizes: Sizes
    inputs: Mapping[int, TensorSpec]
    outputs: Mapping[int, TensorSpec]
    returned: Sequence[int]


@runtime_checkable
class Native(Protocol):
    """An engine that calls our own runtime."""

    def function(self, name: str, result: Any = ctypes.c_int) -> Any: ...

    def error(self, status: int) -> Exception: ...

    def new_state(self) -> "State": ...

    def step(
        self,
        inputs: Placed,
        outputs: Placed,
        sizes: Sizes,
        state: ctypes.c_void_p | None,
        last_only: bool,
    ) -> None: ...


class State:
    """From `Library.new_state`. Calls with one state take turns, and those with others do not."""

    def __init__(self, engine: Native, address: int | None, context: int | None) -> None:
        if not address:
            raise engine.error(1)
        self._engine, self._context = engine, context
        self._handle, self._turn = ctypes.c_void_p(address), threading.RLock()
        self._length = engine.function("state_length", ctypes.c_int64)
        self._latest: Plan | None = None
        # The engine is among the arguments, so that its code stays loaded until then.
        weakref.finalize(self, _destroy, engine, self._handle).atexit = False

    @property
    def length(self) -> int:
        """The positions in its caches."""
        with self._turn:
            return int(self._length(self._handle))

    @property
    def context(self) -> int | None:
        """The most that they can hold. `None` for a model without caches that grow."""
        return self._context

    def reset(self) -> None:
        """Forget everything. It keeps its memory."""
        with self._turn:
            self._engine.function("reset_state", None)(self._handle)
            self._latest = None

    def truncate(self, length: int) -> None:
        """Forget the positions from `length` on."""
        try:
            wanted = ctypes.c_int64(max(min(operator.index(length), 1 << 62), -1 << 62))
        except TypeError:
            raise InputError(f"a length must be a whole number, not {length!r}") from None
        with self._turn:
            if status := self._engine.function("truncate_state")(self._handle, wanted):
                raise self._engine.error(status)

    def copy(self) -> "State":
        """One that goes on from here on its own."""
        with self._turn:
            address = self._engine.function("copy_state", ctypes.c_void_p)(self._handle)
            twin = State(self._engine, address, self._context)
            twin._latest = self._latest
        return twin

    def __copy__(self) -> "State":
        return self.copy()

    def __deepcopy__(self, _: object) -> "State":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise InputError("a state cannot be pickled, for its memory belongs to this process")

    def __repr__(self) -> str:
        return f"<State: {self.length} of {self.context} positions>" if self.context else "<State>"


def _destroy(engine: Native, handle: ctypes.c_void_p) -> None:
    engine.function("destroy_state", None)(handle)
