"""Compile and verify what ``export.py`` has written, with no tuning. Finished runs are kept."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "runs" / "exports"


def facts_of(folder: Path) -> dict:
    """The memory is the peak of the command's own process, which does all but the linking."""
    with tempfile.TemporaryDirectory() as scratch, (folder / "output.log").open("w") as log:
        library, start = Path(scratch, "model.so"), time.monotonic()
        flags = ["--trials", "0", "--work-dir", scratch, "-o", library]
        command = [sys.executable, "-m", "tvm_droplet", "tune", folder / "model.onnx", *flags]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        return {
            "secs": time.monotonic() - start,
            "peak_bytes": 1024 * usage.ru_maxrss,
            "library_bytes": 0 if status else library.stat().st_size,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="as in 'distil*'")
    parser.add_argument("--fresh", action="store_true", help="run them again")
    options = parser.parse_args()
    print("| model, exporter | file, MB | library, MB | time | peak memory over the file |")
    print("|---" * 5 + "|")
    for folder in sorted(set(FOLDER.glob(options.pattern)) & set(FOLDER.glob("*,*"))):
        if options.fresh or not (folder / "facts.json").exists():
            (folder / "facts.json").write_text(json.dumps(facts_of(folder)))
        facts = json.loads((folder / "facts.json").read_text())
        size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
        failure = (
            None
            if facts["library_bytes"]
            else (folder / "output.log").read_text().splitlines()[-1:]
        )
        cells = [folder.name, f"{size / 1e6:.0f}", failure or f"{facts['library_bytes'] / 1e6:.0f}"]
        cells += [f"{facts['secs']:.0f} s", f"{facts['peak_bytes'] / size:.1f}x"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
