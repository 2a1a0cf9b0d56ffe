"""The manual's examples run, and the README renders."""

import re
from pathlib import Path

import docutils.core
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_python_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert any(tmp_path.rglob("database_tuning_record.json"))


def test_the_readme_renders_and_links_every_page():
    readme = (ROOT / "README.rst").read_text()
    docutils.core.publish_doctree(readme, settings_overrides={"halt_level": 2})
    assert all(f"docs/{page.name}" in readme for page in (ROOT / "docs").glob("*.md"))
