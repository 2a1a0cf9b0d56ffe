"""The HTML report and the plot."""

import json
import os
import re
import shutil
import subprocess

import pytest
import tvm
from support import FORMAT_1, SMALL_MATMUL

import tvm_droplet
from tvm_droplet.report.history import TaskHistory
from tvm_droplet.report.page import write_report
from tvm_droplet.report.reading import read_history
from tvm_droplet.workdir.database import ranked_records
from tvm_droplet.workdir.directory import open_directory
from tvm_droplet.workdir.trial_log import GIVEN_UP, TaskLog, Trial, append_trials, read_trials

pytestmark = pytest.mark.usefixtures("warm_workers")

MARKUP = "</pre><script>document.title='run'</script><b id=injected>"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def trial(time, phase, secs, move="", error=None):
    return Trial(time, "conv", 0, phase, move, secs, [], error, {"build": 0.1})


def test_moves_are_told_in_words():
    trials = [
        trial(1, "exploration", 1.12),
        trial(2, "descent", 1.05, "unroll: 0 to 16"),
        trial(2, "descent", 1.0, "tile of j: 4x8 to 2x16"),
        trial(3, "descent", 1.3, "unroll: 0 to 64"),
    ]
    assert TaskHistory(None, TaskLog(trials)).moves() == ["tile of j: 4x8 to 2x16"]


def test_a_run_that_is_still_writing_is_read_and_left_alone(folder):
    with open_directory(folder, lambda stored: stored):
        with (folder / "database_tuning_record.json").open("a") as records:
            records.write("[0,[[[")
        page = write_report(folder).read_text()
        assert (folder / "database_tuning_record.json").read_text().endswith("[0,[[[")
    assert "12 trials" in page and "Where the time went" in page and "def apply_trace" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_a_stock_directory_has_a_report_too(folder):
    for file in folder.glob("droplet*"):
        file.unlink()
    page = write_report(folder).read_text()
    assert "12 trials" in page and "workload_1" in page and "Where the time went" not in page


def test_records_from_before_the_log_count_and_start_the_curve(folder):
    whole, log = read_history(folder), folder / "droplet_trials.jsonl"
    before = [trial for _, trial in read_trials(folder)][:8]
    log.write_text("".join(log.read_text().splitlines(keepends=True)[8:]))
    history = read_history(folder)
    assert [len(task.log.trials) for task in history.tasks] == [9, 3]
    assert history.latency_curve()[0] == pytest.approx(
        sum(min(t.secs for t in before if t.workload == line and t.secs) for line in (0, 1))
    )
    assert min(history.latency_curve().values()) == min(whole.latency_curve().values())


def test_a_trial_that_was_given_up_is_no_failure(folder):
    append_trials(folder, [trial(99, "descent", None, error=GIVEN_UP)])
    page = write_report(folder).read_text()
    assert "No trial failed" in page and "1 trial(s) were given up" in page


def test_the_schedule_runs_when_pasted(folder):
    task, names = read_history(folder).tasks[0], {}
    exec(task.schedule, names)
    with open_directory(folder, lambda stored: stored) as directory:
        mod = directory.workloads[task.entry.workload].mod
        schedule = tvm.s_tir.Schedule(mod)
        names["apply_trace"](schedule)
        best = ranked_records(directory.database, mod, 1)[0].as_measure_candidate().sch
    tvm.ir.assert_structural_equal(schedule.mod, best.mod)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_names_and_errors_stay_text(folder, tmp_path):
    manifest = json.loads((folder / "droplet_manifest.json").read_text())
    manifest["workload"] = manifest["tasks"][0]["name"] = MARKUP
    (folder / "droplet_manifest.json").write_text(json.dumps(manifest))
    errors = [f"timed out after {secs} s {MARKUP}" for secs in (5, 7)]
    append_trials(folder, [trial(99, "descent", None, error=error) for error in errors])
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, write_report(folder).as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    assert "<script" not in dom and "<b id" not in dom
    assert dom.count("&lt;b id=injected&gt;") == 5  # title, heading, table, details and failure
    assert re.search(r"timed out after 5 s.*<td>2</td>", dom)


def test_the_plot_ends_at_the_best_time(tmp_path):
    result = tvm_droplet.tune(SMALL_MATMUL, work_dir=tmp_path, trials=16, progress=False)
    figure = result.plot()
    best = result.database.get_all_tuning_records()[0].run_secs
    assert figure.axes[0].lines[0].get_ydata()[-1] == pytest.approx(
        sum(map(float, best)) / len(best)
    )
    assert {text.get_text() for text in figure.legends[0].texts} >= {"exploration", "descent"}
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_workloads_that_share_a_directory_keep_their_own_plots_and_time(tmp_path):
    first, second = (
        tvm_droplet.tune(kernel, work_dir=tmp_path, trials=4, progress=False)
        for kernel in (SMALL_MATMUL, "matmul:m=8,k=8,n=8")
    )
    trials = [trial for _, trial in read_trials(tmp_path)]
    start = 0
    for line, result in enumerate((first, second)):
        own = [trial for trial in trials if trial.workload == line]
        end = result.plot().axes[0].lines[0].get_xydata()[-1]
        last = max(trial.instant for trial in own)
        assert end == pytest.approx([last - start, min(t.secs for t in own if t.secs)])
        start = own[-1].time
    assert "records of 1 other kernel" in write_report(tmp_path).read_text()
    refined = tvm_droplet.refine(tmp_path, trials=0, progress=False)
    assert refined.workload == tmp_path.name and len(refined.tasks) == 2


def test_a_task_shows_its_measured_time_and_not_the_rescaled_one(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    log = [json.loads(line) for line in (folder / "droplet_trials.jsonl").read_text().splitlines()]
    slowed = [json.dumps(trial | {"raw_secs": [0.777]}) for trial in log]
    (folder / "droplet_trials.jsonl").write_text("\n".join(slowed))
    assert "<td>777 ms</td>" in write_report(folder).read_text()
