"""The HTML report and the plot."""

import json
import os
import re
import shutil
import subprocess

import pytest
from support import FORMAT_1, SMALL_MATMUL

import tvm_droplet
from tvm_droplet.report.history import TaskHistory
from tvm_droplet.report.page import write_report
from tvm_droplet.workdir.directory import WorkDirectory
from tvm_droplet.workdir.trial_log import Trial, append_trials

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
    assert TaskHistory(None, trials).moves() == ["tile of j: 4x8 to 2x16, 12% faster"]


def test_a_run_that_is_still_writing_is_read_and_left_alone(folder):
    with WorkDirectory.open(folder, lambda stored: stored):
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
