"""Compiled code as a Python object that takes and returns NumPy arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from ..errors import InputError, suggest
from .dimensions import as_text
from .metadata import Accuracy, Signature
from .partial_calls import NO_STATE, Wish, run_with_state, run_without_state
from .state import Native, State
from .tensors import Arrays, TensorSpec, as_arrays, ordered_inputs

#: From the checked inputs, and the caller's arrays by the output's position, to all outputs.
Engine = Callable[[list[np.ndarray], Mapping[int, np.ndarray]], list[np.ndarray]]

_ONNX_TYPES = {"float32": "float", "float64": "double"}


class Description(NamedTuple):
    """An input or an output, in ONNX Runtime's words."""

    name: str
    shape: list[int | str]
    type: str


class Origin(NamedTuple):
    """How another process opens the same library."""

    load: Callable[..., "Library"]
    path: Path
    stamp: tuple[int, int]
    threads: int | None


class Library:
    """A loaded library. One of several kernels is indexed by their names."""

    def __init__(
        self,
        signatures: Sequence[Signature],
        engines: dict[str, Engine],
        origin: Origin | None = None,
        why_closed: str = "the library is closed",
    ) -> None:
        self._signatures, self._engines, self._origin = signatures, engines, origin
        self._why_closed = why_closed
        self._is_native = all(isinstance(engine, Native) for engine in engines.values())
        several = signatures if len(signatures) > 1 else ()
        self._parts = {s.name: Library([s], engines, origin, why_closed) for s in several}

    def run(
        self,
        inputs: Any = None,
        input_feed: Mapping[str, object] | None = None,
        run_options: None = None,
        *,
        output_names: Sequence[str] | None = None,
        out: Mapping[str, object] | None = None,
        state: State | None = None,
        last_only: bool = False,
    ) -> list[np.ndarray]:
        """Compute the outputs from a dict of inputs: ``run(feeds)`` or ``run(names, feeds)``.

        Outputs come in the order of the names, by default all in the model's order. Those that
        `out` has an array for are written into it. With a `state`, the call goes on from the last
        one, and by default leaves out what the state holds. `last_only` gives a decoder's outputs
        for the last position alone.
        """
        if input_feed is not None:
            output_names, inputs = inputs or output_names, input_feed
        if run_options is not None:
            raise InputError("run_options are ONNX Runtime's, and must be None here")
        signature = self._signature()
        engine = self._engine(signature)
        wanted = self._positions(output_names) if output_names else None
        is_partial = wanted is not None and len(set(wanted)) < len(signature.outputs)
        if state is not None or last_only or (is_partial and self._is_native):
            wish = Wish(wanted, self._by_position(out), last_only)
            if state is None and self._is_native:
                return run_without_state(cast(Native, engine), signature, inputs, wish)
            return run_with_state(self._with_states(), signature, inputs, wish, state)
        if signature.dimensions:
            inputs, signature = _at_their_sizes(signature, inputs)
        arrays = ordered_inputs(signature.inputs, inputs)
        outputs = engine(arrays, {} if out is None else self._destinations(signature, out))
        return outputs if wanted is None else [outputs[position] for position in wanted]

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        """Take the inputs by position or name. Return the one output, or a tuple of several."""
        signature, count = self._signature(), len(inputs) + len(named)
        names = [spec.name for spec in signature.inputs]
        if len(inputs) > len(names) or (count != len(names) and not named):
            raise InputError(
                f"{signature.name} takes {len(names)} inputs ({', '.join(names)}), not {count}"
            )
        if twice := [name for name in names[: len(inputs)] if name in named]:
            raise InputError(f"the input {twice[0]!r} is given by position and by name")
        outputs = self.run(dict(zip(names, inputs, strict=False), **named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def new_state(self) -> State:
        """An empty one, to hold a decoder's caches or a stream's hidden values between calls."""
        return self._with_states().new_state()

    def get_inputs(self) -> list[Description]:
        return list(map(_description, self._signature().inputs))

    def get_outputs(self) -> list[Description]:
        return list(map(_description, self._signature().outputs))

    @property
    def accuracy(self) -> Accuracy | None:
        """The measured error and each layer's arithmetic, if it was tuned with a tolerance."""
        return self._signature().accuracy

    def close(self) -> None:
        """Free the code and the weights, once the calls that are under way have ended."""
        self._engines.clear()

    def __enter__(self) -> "Library":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> "Library":
        if name not in list(self):
            raise InputError(f"the library has no {name!r}; it holds {', '.join(self)}")
        return self._parts.get(name, self)

    def __iter__(self) -> Iterator[str]:
        return (signature.name for signature in self._signatures)

    def __reduce__(self) -> tuple[object, ...]:
        if self._origin is None or not self._engines:
            raise InputError(f"cannot pickle it: {self._why_closed}")
        return self._reopened, (self._signatures, self._origin)

    @classmethod
    def _reopened(cls, signatures: Sequence[Signature], origin: Origin) -> "Library":
        """A fault waits for the first call, since one in unpickling hangs a pool of processes."""
        try:
            library = origin.load(origin.path, threads=origin.threads)
            if library._origin != origin:  # noqa: SLF001
                raise InputError(f"{origin.path} has changed since it was loaded")
        except InputError as error:
            library = cls(signatures, {}, None, f"the library could not be opened again: {error}")
        return library if len(signatures) > 1 else library[signatures[0].name]

    def _signature(self) -> Signature:
        if self._parts:
            raise InputError(
                f"the library holds {', '.join(self)}; "
                f"choose one, as in library[{self._signatures[0].name!r}]"
            )
        return self._signatures[0]

    def _engine(self, signature: Signature) -> Engine:
        if (engine := self._engines.get(signature.name)) is None:
            raise InputError(self._why_closed)
        return engine

    def _with_states(self) -> Native:
        engine = self._engine(self._signature())
        if not (self._is_native and self._signature().carried):
            raise InputError(NO_STATE)
        return cast(Native, engine)

    def _positions(self, wanted: Sequence[str]) -> list[int]:
        if isinstance(wanted, str):
            raise InputError(f"the outputs' names must be a list, as in [{wanted!r}]")
        places = self._signature().output_places
        for name in wanted:
            if not isinstance(name, str) or name not in places:
                raise InputError(f"there is no output {name!r}{suggest(str(name), places)}")
        return [places[name] for name in wanted]

    def _destinations(
        self, signature: Signature, out: Mapping[str, object]
    ) -> dict[int, np.ndarray]:
        given = self._by_position(out).items()
        return {at: signature.outputs[at].destination(value) for at, value in given}

    def _by_position(self, out: Mapping[str, object] | None) -> dict[int, object]:
        if out is None:
            return {}
        if not isinstance(out, Mapping):
            raise InputError("out must be a dict of arrays, by the outputs' names")
        return dict(zip(self._positions(list(out)), out.values(), strict=True))


def _description(spec: TensorSpec) -> Description:
    kind = _ONNX_TYPES.get(spec.dtype, spec.dtype.replace("_", ""))
    shape = [size if isinstance(size, int) else as_text(size) for size in spec.shape]
    return Description(spec.name, shape, f"tensor({kind})")


def _at_their_sizes(
    signature: Signature, inputs: Arrays
) -> tuple[dict[str, np.ndarray], Signature]:
    arrays = as_arrays(signature.inputs, inputs)
    return arrays, signature.sized(arrays.values()).signature
