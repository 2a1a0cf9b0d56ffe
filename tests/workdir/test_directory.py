"""Work directories that are damaged, foreign or old."""

import base64
import codecs
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FORMAT_1, drive, make_context, matmul
from tvm.s_tir import meta_schedule as ms

from tvm_droplet import DropletSearch, InputError
from tvm_droplet.report.reading import read_history
from tvm_droplet.workdir.directory import SET_ASIDE, open_directory
from tvm_droplet.workdir.records import RECORDS, WORKLOADS

MANIFEST, TRIALS = "droplet_manifest.json", "droplet_trials.jsonl"
TARGET = tvm.target.Target({"kind": "llvm", "mcpu": "x86-64", "num-cores": 1})
STORED = 12  # records and trials in the fixture


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def change(path, edit):
    path.write_bytes(edit(path.read_bytes()))


def opened(folder, target=TARGET):
    """The counts of records and trials, which stock TVM must then agree with."""
    with open_directory(folder, target) as directory:
        assert len(ms.database.JSONDatabase(work_dir=str(folder))) == len(directory.database)
        return len(directory.database), len(directory.trials)


def test_format_version_1_opens_whole_and_unchanged(folder):
    assert opened(folder) == (STORED, STORED)
    assert contents(FORMAT_1).items() <= contents(folder).items()
    history = read_history(folder)
    assert {task.entry.name for task in history.tasks} == {"conv", "product"}
    assert all("def apply_trace" in task.schedule for task in history.tasks)


HARMLESS = {
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
    "no final newline": lambda text: text.rstrip(),
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "byte order mark": lambda text: codecs.BOM_UTF8 + text,
    "joined lines": lambda text: text.replace(b"\n", b"", 1),
    "trailing zeros": lambda text: text + b"\0" * 50,
}


@pytest.mark.parametrize("damage", HARMLESS)
def test_harmless_damage_is_undone(damage, folder):
    for name in (RECORDS, WORKLOADS, TRIALS):
        change(folder / name, HARMLESS[damage])
    assert opened(folder) == (STORED, STORED)
    assert contents(FORMAT_1).items() <= contents(folder).items()
    assert not (folder / SET_ASIDE).exists()


@pytest.mark.parametrize("stray", [b"<<<<<<< HEAD", b'{"note": 1}'])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_stray_line_among_the_workloads_costs_no_record(stray, position, folder):
    lines = (folder / WORKLOADS).read_bytes().splitlines(keepends=True)
    (folder / WORKLOADS).write_bytes(
        b"".join([*lines[:position], stray + b"\n", *lines[position:]])
    )
    assert opened(folder) == (STORED, STORED)
    assert contents(FORMAT_1).items() <= contents(folder).items()
    assert stray in (folder / SET_ASIDE).read_bytes()


@settings(max_examples=20)
@given(st.sampled_from([RECORDS, TRIALS]), st.floats(0, 1))
def test_a_file_cut_at_any_byte_keeps_every_whole_line(name, where):
    text = (FORMAT_1 / name).read_bytes()
    cut = text[: int(where * len(text))]
    whole = [line for line in cut.splitlines() if line in text.splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FORMAT_1, Path(scratch, "run"))
        (folder / name).write_bytes(cut)
        assert opened(folder)[name == TRIALS] == len(whole)
        if len(whole) < len(cut.splitlines()):
            assert cut.splitlines()[-1].strip() in (folder / SET_ASIDE).read_bytes()


def edit_line(number, edit):
    def apply(text):
        lines = text.splitlines(keepends=True)
        lines[number] = edit(lines[number])
        return b"".join(lines)

    return apply


def with_time(secs):
    def edit(line):
        record = json.loads(line)
        record[1][1] = [secs]
        return json.dumps(record).encode() + b"\n"

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        lambda line: line[:200],  # cut, and the next record appended to it
        lambda line: b"\xff\xfe" + line[20:],
        lambda line: line.replace(b"[0,", b"[7,", 1).replace(b"[1,", b"[7,", 1),
        lambda line: line.replace(b"GetLoops", b"GetLost"),
        lambda line: b"[1, 2]\n",
        lambda line: line.replace(b'"kind"', b'"kinx"'),
        lambda line: line.replace(b"x86-64", b"x86-65"),
        with_time(-1),
    ],
)
def test_one_bad_record_is_set_aside_and_reported(edit, folder, caplog):
    change(folder / RECORDS, edit_line(3, edit))
    assert opened(folder)[0] == STORED - 1
    assert "1 unusable line(s)" in caplog.text
    assert (
        edit((FORMAT_1 / RECORDS).read_bytes().splitlines()[3]).strip()
        in (folder / SET_ASIDE).read_bytes()
    )


def records_by_shape(folder):
    shapes = [
        tuple(map(int, record.workload.mod["main"].params[0].shape))
        for record in ms.database.JSONDatabase(work_dir=str(folder)).get_all_tuning_records()
    ]
    return {shape: shapes.count(shape) for shape in shapes}


@pytest.mark.parametrize("line", [0, 1])
@pytest.mark.parametrize("damage", [lambda t: t[:300] + b"\n", lambda t: t[1:], lambda t: b"\n"])
def test_a_lost_workload_takes_only_its_own_records(line, damage, folder):
    before = records_by_shape(folder)
    change(folder / WORKLOADS, edit_line(line, damage))
    with open_directory(folder, TARGET) as directory:
        context = make_context(matmul(3, 5, 4), TARGET, DropletSearch())
        assert directory.line_of(context.mod) == 2 - line
        drive(context, 2, database=directory.database)
    after = records_by_shape(folder)
    assert after.pop((3, 5)) == 2 and len(after) == 1 and after.items() <= before.items()
    assert opened(folder)[0] == 2 + sum(after.values())


def test_a_workload_is_not_served_the_records_of_a_line_that_was_deleted(folder):
    change(folder / WORKLOADS, edit_line(0, lambda _: b""))
    assert opened(folder)[0] == 0


def test_a_workload_stored_twice_does_not_shift_the_next(folder):
    change(folder / WORKLOADS, lambda text: text + text.splitlines(keepends=True)[0])
    with open_directory(folder, TARGET) as directory:
        drive(
            make_context(matmul(3, 5, 4), TARGET, DropletSearch()), 2, database=directory.database
        )
    assert records_by_shape(folder)[3, 5] == 2


def test_a_damaged_manifest_is_set_aside(folder):
    change(folder / MANIFEST, lambda text: text[:40])
    assert opened(folder) == (STORED, STORED)
    assert b"format_version" in (folder / SET_ASIDE).read_bytes()


def with_manifest(folder, **changes):
    manifest = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps({**manifest, **changes}))


@pytest.mark.parametrize("damage", [{"calls": "n/a"}, {"flop": None}, {"name": None}])
def test_a_manifest_with_a_value_of_another_type_is_set_aside(damage, folder):
    first, second = json.loads((folder / MANIFEST).read_text())["tasks"]
    with_manifest(folder, tasks=[first | damage, second])
    assert {task.entry.name for task in read_history(folder).tasks} == {"workload_0", "workload_1"}
    assert opened(folder) == (STORED, STORED)
    assert b"tvm_version" in (folder / SET_ASIDE).read_bytes()


@pytest.mark.parametrize("damage", [{"raw_secs": ["n/a"]}, {"spent": {"build": None}}])
def test_a_trial_with_a_value_of_another_type_is_set_aside(damage, folder):
    first, *rest = (folder / TRIALS).read_text().splitlines()
    (folder / TRIALS).write_text("\n".join([json.dumps(json.loads(first) | damage), *rest]))
    assert opened(folder) == (STORED, STORED - 1)


@pytest.mark.parametrize("target", [{"kind": "gone"}, {"kind": "llvm", "gone": 1}])
def test_a_stored_target_that_tvm_does_not_know_is_refused(target, folder):
    with_manifest(folder, target=target)
    before = contents(folder)
    with pytest.raises(InputError, match=r"cannot read the target.*gone"):
        opened(folder, lambda stored: stored)
    assert contents(folder) == before


def from_another_tvm(line):
    digest, source = json.loads(line)
    graph = json.loads(base64.b64decode(source)[8:])
    graph["metadata"]["tvm_version"], graph["nodes"][-1]["type"] = "0.19.0", "tir.Gone"
    text = json.dumps(graph).encode()
    source = base64.b64encode(len(text).to_bytes(8, "little") + text).decode()
    return json.dumps([digest, source]).encode() + b"\n"


def older_records(folder):
    with_manifest(folder, tvm_version="0.24.0")
    change(folder / RECORDS, lambda text: text.replace(b"GetSBlock", b"GetBlock"))


@pytest.mark.parametrize(
    ("spoil", "target", "message"),
    [
        (
            lambda f: None,
            {"kind": "llvm", "mcpu": "haswell"},
            "x86-64', not for 'llvm -mcpu=haswell",
        ),
        (lambda f: (f / MANIFEST).unlink(), "nvidia/nvidia-a100", "x86-64', not for 'cuda"),
        (lambda f: with_manifest(f, format_version=2), TARGET, "version 2.*up to version 1"),
        (older_records, TARGET, f"TVM 0.24.0, and TVM {tvm.__version__}"),
        (
            lambda f: change(f / WORKLOADS, edit_line(0, from_another_tvm)),
            TARGET,
            "TVM 0.19.0, and",
        ),
    ],
)
def test_a_refusal_names_both_sides_and_changes_nothing(spoil, target, message, folder):
    spoil(folder)
    change(folder / RECORDS, lambda text: text + b"\n[0,[")
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        opened(folder, tvm.target.Target(target))
    assert contents(folder) == before


def test_other_threads_and_another_tvm_that_can_read_it_are_welcome(folder):
    with_manifest(folder, tvm_version="0.26.0")
    assert (
        opened(folder, tvm.target.Target({"kind": "llvm", "mcpu": "x86-64", "num-cores": 8}))[0]
        == STORED
    )


def test_a_second_writer_is_refused_and_a_stale_lock_is_not_an_obstacle(folder):
    (folder / "droplet.lock").write_text("12345")
    with open_directory(folder, TARGET):
        for _ in range(2):
            with pytest.raises(InputError, match="another run is writing"):
                opened(folder)
    assert opened(folder) == (STORED, STORED)
