"""MetaSchedule's two database files, checked before TVM sees them: it crashes on a blank line."""

import base64
import importlib
import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir.meta_schedule.database import TuningRecord, Workload

from ..errors import InputError
from ..loops.byte_space import register
from ..targets.config import TargetConfig
from .json_lines import Line, read_lines, rewrite

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"

_WORKLOAD_START = r'\[\s*"\d+"\s*,\s*"'
_RECORD_START = r"\[\s*\d+\s*,\s*\[\s*\[\s*\[\s*[\[\]]"
_REMAINS_OF_A_WORKLOAD = re.compile(rb'^\[\s*"\d|[A-Za-z0-9+/]{100}')  # its start, or its Base64
_LENGTH_BYTES = 8  # before the JSON of a serialised module
_LOST = "tvm_droplet.lost_workload"

RecordJson = list[Any]  # its trace, its times, its target and its arguments


class RecordFiles:
    """The files' contents, sorted into what can be read and what cannot. Only `mend` writes."""

    def __init__(self, folder: Path) -> None:
        self.workloads: list[Workload | None] = []  # by line, since records name them so
        self.lines: dict[int, int] = {}  # the first with each workload, by its structural hash
        self.targets: list[TargetConfig] = []
        self.unreadable: dict[str, list[bytes]] = {WORKLOADS: [], RECORDS: []}
        self.foreign_version: str | None = None  # of a TVM whose workloads this one cannot load
        self._folder = folder
        self._workload_lines: list[bytes] = []
        self._records: list[tuple[int, bytes]] = []  # each with its workload's line
        lines = list(read_lines(folder / WORKLOADS, _WORKLOAD_START, keep_blank=True))
        self._read_records(self._read_workloads(self._without_strays(lines)))

    def records(self) -> Iterator[tuple[int, RecordJson]]:
        """Each readable record's JSON, with the line of its workload."""
        return ((line, json.loads(text)[1]) for line, text in self._records)

    def set_aside(self, is_bad: Callable[[Workload, RecordJson], bool]) -> int:
        """Count as unreadable the records that `is_bad` picks by their workload and JSON."""
        verdicts = [is_bad(self.workloads[line], record) for line, record in self.records()]
        self.unreadable[RECORDS] += [text for _, text in compress(self._records, verdicts)]
        self._records = list(compress(self._records, (not verdict for verdict in verdicts)))
        return sum(verdicts)

    def mend(self) -> bool:
        """Rewrite the files without what is unreadable, and say whether they had to be."""
        # Records first: should we be killed in between, none names a workload that has gone.
        changed = rewrite(self._folder / RECORDS, [text for _, text in self._records])
        return rewrite(self._folder / WORKLOADS, self._workload_lines) or changed

    def _without_strays(self, lines: list[Line]) -> list[Line]:
        """Blank or foreign lines were mostly put in, unless records name more than the others."""
        filled = [line for line in lines if line.text]
        own = [line for line in filled if _REMAINS_OF_A_WORKLOAD.search(line.text)]
        highest = self._highest_line() if len(own) < len(lines) else -1
        if highest >= len(own):
            return filled if highest < len(filled) else lines
        self.unreadable[WORKLOADS] += [line.text for line in filled if line not in own]
        return own

    def _highest_line(self) -> int:
        lines = read_lines(self._folder / RECORDS, _RECORD_START)
        return max((line.value[0] for line in lines if _is_record(line.value)), default=-1)

    def _read_workloads(self, lines: list[Line]) -> dict[int, int]:
        """For each readable line, the first line with the same workload."""
        first_line: dict[int, int] = {}
        for number, line in enumerate(lines):
            workload = self._load_workload(line.value)
            if workload is None:
                self.unreadable[WORKLOADS].append(line.text)
            else:
                digest = tvm_ffi.structural_hash(workload.mod)
                first_line[number] = self.lines.setdefault(digest, number)
            # TVM numbers a new workload by counting distinct ones, so every line must stay one.
            is_kept = workload is not None and first_line[number] == number
            self._workload_lines.append(line.text if is_kept else _placeholder(number))
            self.workloads.append(
                workload if workload and is_kept and len(workload.mod.functions) else None
            )
        while self.workloads and self.workloads[-1] is None:
            del self.workloads[-1], self._workload_lines[-1]
        usable = {number for number, workload in enumerate(self.workloads) if workload is not None}
        return {number: first for number, first in first_line.items() if first in usable}

    def _load_workload(self, value: Any) -> Workload | None:
        try:
            written_by = _version_in(value)
        except (ValueError, TypeError, LookupError):
            return None
        try:
            return Workload.from_json(value)
        except Exception:  # TVM raises many types
            if written_by != _version_in(Workload(tvm.IRModule({})).as_json()):
                self.foreign_version = written_by
            return None

    def _read_records(self, first_line: dict[int, int]) -> None:
        needs_intrinsics = False
        sizes = {number: _sizes(self.workloads[first]) for number, first in first_line.items()}
        for line in read_lines(self._folder / RECORDS, _RECORD_START):
            if not (_is_record(line.value) and _fits(line.value[1][3], sizes.get(line.value[0]))):
                self.unreadable[RECORDS].append(line.text)
                continue
            number, record = line.value
            text = line.text
            if first_line[number] != number:
                text = json.dumps([first_line[number], record], separators=(",", ":")).encode()
            self._records.append((first_line[number], text))
            if record[2] and record[2] not in self.targets:
                self.targets.append(record[2])
            needs_intrinsics |= any([not register(name) for name in _intrinsics(record)])
        if needs_intrinsics:
            importlib.import_module("tvm.s_tir.tensor_intrin")


def require_records(folder: Path) -> None:
    if not (folder / RECORDS).is_file():
        raise InputError(f"{folder} is not a MetaSchedule work directory: it has no {RECORDS}")


def does_not_replay(workload: Workload, record: RecordJson) -> bool:
    try:
        TuningRecord.from_json(record, workload)
    except Exception:  # TVM raises many types
        return True
    return False


def _intrinsics(record: RecordJson) -> list[str]:
    (instructions, _), *_ = record
    steps = (step for step in instructions if isinstance(step, list) and step[:1] == ["Tensorize"])
    return [
        str(step[2][0]) if step[2:3] and isinstance(step[2], list) and step[2] else ""
        for step in steps
    ]


def _is_record(value: object) -> bool:
    match value:
        case [
            int(),
            [[list(), list()], list() | None as times, {"kind": str()} | None, list() | None],
        ]:
            # A time of zero or less would rank first for ever.
            return all(isinstance(t, int | float) and 0 < t < math.inf for t in times or ())
    return False


def _sizes(workload: Workload) -> list[int | None]:
    """The elements in each parameter, where a schedule cannot change that."""
    func, *_ = workload.mod.functions.values()
    repacked = [int(position) for position in func.attrs.get("layout_free_buffers", [])]
    shapes = [getattr(parameter, "shape", [None]) for parameter in func.params]
    return [
        math.prod(map(int, shape))
        if position not in repacked and all(isinstance(n, tvm.tirx.IntImm) for n in shape)
        else None
        for position, shape in enumerate(shapes)
    ]


def _fits(arguments: list[list[Any]] | None, sizes: list[int | None] | None) -> bool:
    """Whether a record can be of the workload that it names, which damage may have shifted."""
    if sizes is None or arguments is None:
        return sizes is not None
    try:
        pairs = zip(arguments, sizes, strict=True)
        return all(size in (None, math.prod(argument[2])) for argument, size in pairs)
    except (ValueError, TypeError, LookupError):
        return False


def _placeholder(number: int) -> bytes:
    return json.dumps(Workload(tvm.IRModule({}, attrs={_LOST: number})).as_json()).encode()


def _version_in(workload: Any) -> str:
    """The TVM that serialised a workload. It raises if the workload is not whole."""
    graph = json.loads(base64.b64decode(workload[1], validate=True)[_LENGTH_BYTES:])
    header = graph.get("metadata") or graph.get("attrs") or {}
    return str(header.get("tvm_version", "of an unknown version"))
