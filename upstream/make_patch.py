"""Print the patch that adds the strategy to apache/tvm. It is made from tvm_droplet/search/."""

from __future__ import annotations

import argparse
import difflib
import importlib.util
import itertools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
PACKAGE = HERE.parent / "tvm_droplet"
SEARCH = PACKAGE / "search"
# By their paths in the patch. The fitted starts, plans and templates stand on some of `schedules`.
_SCHEDULES = ("__init__.py", "inlining.py", "loop_nest.py", "registers.py", "plans/*.py")
_SCHEDULES += ("dots.py", "vector_math.py", "templates/*.py")
SOURCES = {path.relative_to(SEARCH): path for path in sorted(SEARCH.rglob("*.py"))} | {
    path.relative_to(PACKAGE): path
    for pattern in _SCHEDULES
    for path in sorted(PACKAGE.glob(f"schedules/{pattern}"))
}
STRATEGIES = "s_tir/meta_schedule/search_strategy"
TESTS = "tests/python/s_tir/meta_schedule/test_meta_schedule_droplet_search.py"
TVM_STYLE = [
    "--isolated",
    *("--line-length", "100"),
    *("--target-version", "py310"),
    *("--config", "lint.select = ['E', 'F', 'I', 'UP', 'RUF']"),
    *("--config", "lint.isort.known-first-party = ['tvm']"),
]

_EXPORT = '\nfrom .strategy import DropletSearch\n\n__all__ = ["DropletSearch"]\n'
# Each goes before the line that starts with its key. The import is late, as the package needs
# all of MetaSchedule.
_INSERTIONS = {
    '        ] = "evolutionary",': '            "droplet",\n',
    '        raise ValueError(f"Unknown SearchStrategy': (
        '        if kind == "droplet":\n'
        "            # pylint: disable-next=import-outside-toplevel\n"
        "            from .droplet import DropletSearch\n"
        "\n"
        "            return DropletSearch(*args, **kwargs)\n"
    ),
}


def make_patch(package: Path) -> str:
    """`package` is the folder of TVM's Python package, which gives the context and the header."""
    factory = (package / STRATEGIES / "search_strategy.py").read_text()
    header = _licence_header((package / STRATEGIES / "__init__.py").read_text())
    folder = f"python/tvm/{STRATEGIES}"
    added = {
        f"{folder}/droplet/{name}": path.read_text().replace("..schedules", ".schedules")
        for name, path in SOURCES.items()
    }
    added[f"{folder}/droplet/__init__.py"] += _EXPORT
    added[TESTS] = (HERE / "droplet_search_tests.py").read_text()
    parts = [_diff(f"{folder}/search_strategy.py", factory, _with_the_name(factory))]
    parts += [_diff(path, None, header + _in_tvm_style(text)) for path, text in added.items()]
    return "".join(itertools.chain(*parts))


def _licence_header(source: str) -> str:
    return "".join(itertools.takewhile(lambda line: line.startswith("#"), source.splitlines(True)))


def _with_the_name(factory: str) -> str:
    for anchor, lines in _INSERTIONS.items():
        if factory.count(f"\n{anchor}") != 1:
            raise SystemExit(f"SearchStrategy.create has changed: no single line {anchor.strip()}")
        factory = factory.replace(f"\n{anchor}", f"\n{lines}{anchor}")
    return factory


def _in_tvm_style(source: str) -> str:
    """TVM sorts its own imports apart from other packages'."""
    command = [sys.executable, "-m", "ruff", "check", *TVM_STYLE, "--fix", "--quiet", "-"]
    return subprocess.check_output(command, input=source, text=True)


def _diff(path: str, old: str | None, new: str) -> Iterator[str]:
    yield f"diff --git a/{path} b/{path}\n" + "new file mode 100644\n" * (old is None)
    source = "/dev/null" if old is None else f"a/{path}"
    yield from difflib.unified_diff(
        (old or "").splitlines(True), new.splitlines(True), source, f"b/{path}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkout", nargs="?", type=Path, help="of TVM (default: the installed one)"
    )
    checkout = parser.parse_args().checkout
    package = checkout / "python" / "tvm" if checkout else installed_tvm()
    if not (package / STRATEGIES).is_dir():
        parser.error(f"{package / STRATEGIES} does not exist")
    sys.stdout.write(make_patch(package))


def installed_tvm() -> Path:
    return Path(importlib.util.find_spec("tvm").origin).parent


if __name__ == "__main__":
    main()
