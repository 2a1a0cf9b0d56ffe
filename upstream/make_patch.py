"""Print the patch that adds the strategy to apache/tvm. It is made from `search/core/`."""

from __future__ import annotations

import argparse
import ast
import difflib
import graphlib
import importlib.util
import itertools
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
CORE = HERE.parent / "tvm_droplet" / "search" / "core"
STRATEGIES = "s_tir/meta_schedule/search_strategy"
MODULE = f"python/tvm/{STRATEGIES}/droplet_search.py"  # TVM has one file for each strategy
TESTS = "tests/python/s_tir/meta_schedule/test_meta_schedule_droplet_search.py"
TVM_STYLE = [
    "--isolated",
    *("--line-length", "100"),
    *("--target-version", "py310"),
    *("--config", "lint.select = ['E', 'F', 'I', 'UP', 'RUF']"),
    *("--config", "lint.isort.known-first-party = ['tvm']"),
    *("--config", "lint.per-file-ignores = {'__init__.py' = ['F401']}"),
]

_DOCSTRING = '"""Droplet Search Strategy"""\n\n'
_IN_TVMS_WORDS = {
    "from tvm.s_tir.meta_schedule.search_strategy.": "from .",
    "from tvm.s_tir.meta_schedule import": "from .. import",
    "  # noqa: SLF001": "",
    "centre": "center",
    "factorisation": "factorization",
    "neighbour": "neighbor",
}
# By file. Each text goes before the line that starts with its key.
_INSERTIONS = {
    "__init__.py": {"from .evolutionary_search": "from .droplet_search import DropletSearch\n"},
    "search_strategy.py": {
        "        ],\n    ]": '            "droplet",\n',
        '        ] = "evolutionary",': '            "droplet",\n',
        "            EvolutionarySearch,": "            DropletSearch,\n",
        '        raise ValueError(f"Unknown SearchStrategy': (
            '        if kind == "droplet":\n            return DropletSearch(*args, **kwargs)\n'
        ),
    },
}


def make_patch(package: Path) -> str:
    """`package` is the folder of TVM's Python package, which gives the context and the header."""
    parts = []
    for name, insertions in _INSERTIONS.items():
        old = (package / STRATEGIES / name).read_text()
        parts += _diff(f"python/tvm/{STRATEGIES}/{name}", old, _inserted(name, old, insertions))
    header = _licence_header((package / STRATEGIES / "__init__.py").read_text())
    added = {MODULE: joined(CORE), TESTS: (HERE / "droplet_search_tests.py").read_text()}
    for path, text in added.items():
        parts += _diff(path, None, header + _in_tvm_style(text))
    return "".join(parts)


def joined(folder: Path) -> str:
    """The folder's modules as one, each after those that it imports."""
    sources = {path.stem: path.read_text() for path in sorted(folder.glob("[!_]*.py"))}
    needs = {
        name: [node.module for node in ast.parse(source).body if _is_relative_import(node)]
        for name, source in sources.items()
    }
    imports, bodies = zip(
        *(_split(sources[name]) for name in graphlib.TopologicalSorter(needs).static_order()),
        strict=True,
    )
    body = "\n\n".join(bodies)
    if twice := [name for name, count in Counter(_defined(body)).items() if count > 1]:
        raise SystemExit(f"several modules of {folder} define {', '.join(twice)}")
    future = "from __future__ import annotations\n"
    return _DOCSTRING + "".join(dict.fromkeys([future, *itertools.chain(*imports)])) + "\n" + body


def _is_relative_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.level > 0


def _split(source: str) -> tuple[list[str], str]:
    """A module's imports from elsewhere, and all that follows its imports."""
    nodes = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
    outside = [ast.unparse(node) + "\n" for node in nodes if not _is_relative_import(node)]
    return outside, "".join(source.splitlines(True)[nodes[-1].end_lineno :]).lstrip("\n")


def _defined(source: str) -> Iterator[str]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (n.id for n in ast.walk(node.targets[0]) if isinstance(n, ast.Name))


def _licence_header(source: str) -> str:
    return "".join(itertools.takewhile(lambda line: line.startswith("#"), source.splitlines(True)))


def _inserted(name: str, source: str, insertions: dict[str, str]) -> str:
    for anchor, lines in insertions.items():
        if source.count(f"\n{anchor}") != 1:
            raise SystemExit(f"TVM's {name} has changed: no single line {anchor.strip()}")
        source = source.replace(f"\n{anchor}", f"\n{lines}{anchor}")
    return source


def _in_tvm_style(source: str) -> str:
    """With TVM's spelling, and its imports merged and sorted as TVM does."""
    for ours, theirs in _IN_TVMS_WORDS.items():
        source = source.replace(ours, theirs)
    for command in ["check", "--select", "I", "--fix"], ["format"]:
        ruff = [sys.executable, "-m", "ruff", *command, *TVM_STYLE, "--quiet", "-"]
        source = subprocess.check_output(ruff, input=source, text=True)
    return source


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
