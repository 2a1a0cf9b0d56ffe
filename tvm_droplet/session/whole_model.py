"""A session's whole model: a file for the compiler, and ONNX Runtime whenever that is needed."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from ..runtime.library import Description
from .model_file import ModelFile
from .onnx_runtime import NAME, new_session
from .plan import Plan
from .replaced_weights import replaces_weights
from .stages import Values

_METADATA = (
    *("producer_name", "graph_name", "graph_description", "domain", "description", "version"),
    "custom_metadata_map",
)


class WholeModel:
    peer = NAME

    def __init__(self, given: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._given, self._arguments, self._keywords = given, arguments, keywords
        self._file: ModelFile | None = None
        self._session: Any = None
        self._handed_over: str | bytes = ""  # to the compiler
        self._notes: dict[str, Any] | None = None
        self.name, self.digest = "the model", ""

    def read(self) -> str | None:
        """Says why the model cannot be compiled, if that shows already."""
        if not isinstance(self._given, str | bytes):
            return "it is neither a path nor bytes"
        try:
            self._file = ModelFile(self._given)
            self.name, self.digest, options = self._file.name, self._file.digest, self._arguments[0]
            if options is not None and replaces_weights(options, self._file.stand_in):
                return "its options replace some of its weights"
        except (InputError, OSError) as error:
            return str(error)
        return None

    @property
    def session(self) -> Any:
        if (session := self._session) is None:
            model = self._file.content() if self._file else self._given
            session = new_session(model, *self._arguments, **self._keywords)
            self._session = session
        return session

    @property
    def notes(self) -> dict[str, Any]:
        """What ONNX Runtime says of the model."""
        if self._notes is None:
            session, metadata = self.session, self.session.get_modelmeta()
            self._notes = {
                side: [(x.name, x.shape, x.type) for x in getattr(session, f"get_{side}")()]
                for side in ("inputs", "outputs", "overridable_initializers")
            } | {"metadata": {name: getattr(metadata, name) for name in _METADATA}}
        return self._notes

    @notes.setter
    def notes(self, notes: dict[str, Any]) -> None:
        self._notes = notes

    def described(self, side: str) -> list[Description]:
        return [Description(name, list(shape), kind) for name, shape, kind in self.notes[side]]

    def onnx_file(self, folder: Path, feeds: Values) -> Path:
        assert self._file is not None
        content = self._handed_over = self._file.content()
        if isinstance(content, str):
            return Path(content)
        (folder / "model.onnx").write_bytes(content)
        return folder / "model.onnx"

    def approve(self, plan: Plan) -> None:
        assert self._file is not None
        if self._file.content() != self._handed_over:
            raise InputError("its file has changed while it was being compiled")
        plan.notes = self.notes
        if plan.is_compiled:
            self._session = None  # it holds a second copy of the weights
