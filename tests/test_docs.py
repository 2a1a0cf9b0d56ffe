"""The manual's examples run, its links resolve, and the README renders."""

import importlib.util
import io
import json
import re
import shlex
from pathlib import Path

import docutils.core
import onnx.parser
import pytest
from decoder_fixtures import VOCABULARY, genai_decoder

import tvm_droplet
from tvm_droplet.cli.entry import parse

pytestmark = pytest.mark.usefixtures("warm_workers")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.rst", *ROOT.glob("docs/*.md"), *ROOT.glob("tutorials/*.md")]
ALL_PAGES = [
    *PAGES,
    ROOT / "CHANGELOG.md",
    *ROOT.glob("upstream/*.md"),
    *ROOT.glob("tutorials/*.ipynb"),
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


EXAMPLES = [
    x for page in ("python", "ranges", "kernels", "tolerance") for x in examples(f"{page}.md")
]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_python_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert any(tmp_path.rglob("database_tuning_record.json"))


def test_the_example_of_a_session(compiler, capsys):
    (example,) = examples("sessions.md")
    exec(example, {})
    assert "(NonZero) has a shape that depends on data" in capsys.readouterr().out


def test_the_examples_for_a_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        "model (float[1, 3, 224, 224] input) => (float[1, 3, 224, 224] scores)"
        "{ scores = Exp(input) }"
    )
    result = tvm_droplet.tune(source, trials=2)
    result.export("model.so")
    result.deploy("dist/net")
    names = {}
    for example in examples("models.md") + examples("library.md") + examples("deployment.md"):
        exec(example, names)
        assert (names.pop("scores") == 1).all()


def test_the_tutorials_chat(tmp_path, monkeypatch, capsys):
    """With a small model that knows a few words, and babbles until its context is full."""
    monkeypatch.chdir(tmp_path)
    tvm_droplet.tune(genai_decoder(4), trials=0).export("llm.so")
    vocabulary = {f"w{number}": number for number in range(VOCABULARY - 1)}
    model = {
        "type": "WordLevel",
        "vocab": vocabulary | {"<|im_end|>": VOCABULARY - 1},
        "unk_token": "w0",
    }
    Path("llm").mkdir()
    Path("llm/tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n"))
    (chat,) = examples("../tutorials/11-chat-and-transcribe.md")
    exec(chat, names := {})
    answers = capsys.readouterr().out.splitlines()
    assert len(answers) == 2 and len(chat.splitlines()) <= 20
    assert names["state"].length >= len(answers[0].split()) > 0


def test_every_documented_command_line_parses():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^ *(?:tvm-droplet|ci/droplet) (.*)", text, re.MULTILINE)
    assert len(lines) >= 5
    for line in lines:
        parse(shlex.split(line, comments=True))


def test_the_readme_renders_and_links_every_page():
    readme = (ROOT / "README.rst").read_text()
    docutils.core.publish_doctree(readme, settings_overrides={"halt_level": 2})
    assert all(f"docs/{page.name}" in readme for page in (ROOT / "docs").glob("*.md"))


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def local_links(page):
    pattern = r"<([^<>]+)>`_" if page.suffix == ".rst" else r"\]\(([\w./:#-]+)\)"
    return [link for link in re.findall(pattern, without_code_blocks(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    linked = page.parent / path if path else page
    return linked.exists() and (not anchor or anchor in anchors(linked))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(link, page) for page in ALL_PAGES for link in local_links(page)]
    assert len(links) >= 50
    assert [f"{page.name}: {link}" for link, page in links if not resolves(link, page)] == []


def test_every_documented_benchmark_exists():
    text = "\n".join(page.read_text() for page in ALL_PAGES)
    modules = set(re.findall(r"-m (benchmarks[.\w]*\w)", text))
    assert len(modules) >= 10
    assert [name for name in modules if not importlib.util.find_spec(name)] == []
