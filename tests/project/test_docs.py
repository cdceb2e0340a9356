"""The examples in the docs run, the links resolve, and the API reference matches the code."""

import doctest
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from sklearn.utils import get_tags

import gpucluster

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
GENERATE = runpy.run_path(str(ROOT / "docs" / "generate.py"))

SKIP_PREFIX = "# Needs "
"""The prefix of a code block that cannot run in a test, such as `# Needs a GPU.`"""

LANGUAGES = {"python", "sh", "text", "", "bat", "cuda", "cpp", "json", "toml", "dockerfile"}
"""The allowed fence languages. An alias such as `py` or `bash` would skip its example."""

# One process runs a page, so that its Python blocks share their variables.
RUNNER = """
import json, subprocess, sys
variables = {"__name__": "__main__"}
for language, location, code in json.load(sys.stdin):
    print("Running", location, flush=True)
    if language == "python":
        exec(compile(code, location, "exec"), variables)
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
"""


def parse_markdown(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return MarkdownIt("commonmark").enable("table").parse(text)


def find_examples(page):
    """Return `(language, location, code)` for each runnable code block."""
    examples = []
    for block in (token for token in parse_markdown(page) if token.type == "fence"):
        language = block.info
        location = f"{page.name}:{block.map[0] + 1}"
        code = block.content
        assert language in LANGUAGES, f"{location} has the unknown language {language!r}"
        if language == "python":
            compile(code, location, "exec")
        calls_cli = language == "sh" and re.search(r"(^|[\s(])gpucluster\s", code)
        if (language == "python" or calls_cli) and not code.startswith(SKIP_PREFIX):
            examples.append((language, location, code))
    return examples


def run_examples(page, temporary_directory):
    blocks = find_examples(page)
    if any(block[0] == "sh" for block in blocks) and not shutil.which("bash"):
        pytest.skip("the page has shell examples, and there is no bash")
    working_directory = temporary_directory / "empty"
    bin_directory = temporary_directory / "bin"
    working_directory.mkdir()
    bin_directory.mkdir()
    for name, options in ("gpucluster", "-m gpucluster"), ("python", ""), ("python3", ""):
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {options} "$@"\n'
        (bin_directory / name).write_text(script, newline="\n")
        (bin_directory / name).chmod(0o755)
    path = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(blocks),
        cwd=working_directory,
        env={**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def iter_anchors(page):
    """Yield the anchor that GitHub generates for each heading."""
    tokens = parse_markdown(page)
    name_counts = Counter()
    for i, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[i + 1].children)
            name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{name}-{name_counts[name]}" if name_counts[name] else name
            name_counts[name] += 1


def iter_links(page):
    """Yield `(path, anchor)` for each relative link and image."""
    for child in (child for token in parse_markdown(page) for child in token.children or []):
        url = urlsplit(child.attrGet("href") or child.attrGet("src") or "")
        if child.type in ("link_open", "image") and not url.scheme:
            target = page.parent / unquote(url.path) if url.path else page
            yield target.resolve(), unquote(url.fragment)


def find_broken_links(page):
    links = list(iter_links(page))
    anchors = {
        file: set(iter_anchors(file))
        for file in {f for f, fragment in links if fragment and f.is_file()}
    }
    return [
        f"{file.name}#{anchor}".rstrip("#")
        for file, anchor in links
        if not file.exists() or (anchor and anchor not in anchors[file])
    ]


def get_relative_path(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_examples(page)], ids=get_relative_path
)
def test_examples_run(page, tmp_path):
    result = run_examples(page, tmp_path)
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("```python\nx = 1\n```\n```python\nassert x\n```", True),
        ("- In a list:\n\n  ```python\n  x\n  ```", False),
        ("```python\n# Needs a GPU.\nx\n```\n```sh\npip install .\n```", True),
        ("```sh\ngpucluster --help > a\n```\n```python\nassert open('a').read()\n```", True),
        ("```sh\ngpucluster --no-such-flag | cat\ntrue\n```", False),
    ],
    ids=["shared variables", "unknown name", "skipped", "shared directory", "failed command"],
)
def test_broken_example_is_detected(text, passes, tmp_path):
    (tmp_path / "page.md").write_text(text)
    assert (run_examples(tmp_path / "page.md", tmp_path).returncode == 0) == passes


def test_doctests_pass():
    sources = [path for path in ROOT.glob("gpucluster/**/*.py") if b">>>" in path.read_bytes()]
    assert sources
    for path in sources:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        result = doctest.testmod(importlib.import_module(name), verbose=False)
        assert result.attempted and not result.failed, name


def test_links_resolve():
    broken = {get_relative_path(page): find_broken_links(page) for page in PAGES + NOTEBOOKS}
    assert not {page: links for page, links in broken.items() if links}


def test_broken_link_is_detected(tmp_path):
    text = "# A `b`, c\n# A b, c\n[1](#a-b-c) [2](a.md#a-b-c-1) [3](#d) ![4](e.png) [5](https://f)"
    (tmp_path / "a.md").write_text(text)
    assert find_broken_links(tmp_path / "a.md") == ["a.md#d", "e.png"]


def test_index_lists_every_page_and_notebook():
    index = ROOT / "docs" / "README.md"
    linked = {file for file, _ in iter_links(index)} | {index, ROOT / "README.md"}
    # A page in a subdirectory may be linked from a page outside it instead.
    linked |= {
        file
        for page in PAGES
        for file, _ in iter_links(page)
        if file.parent != page.parent and file.parents[1] == index.parent
    }
    assert not {path for path in PAGES + NOTEBOOKS if path.resolve() not in linked}


def test_generated_files_are_current():
    message = "run `python docs/generate.py`"
    assert (ROOT / "docs/api.md").read_text("utf-8") == GENERATE["render_api_reference"](), message
    assert (ROOT / "docs/images/algorithms.png").read_bytes() == GENERATE["extract_tour_image"](), (
        message
    )


def test_api_reference_has_every_public_name():
    documented = re.findall(r"^### (\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    for module in map(
        importlib.import_module, [*GENERATE["MODULES"], "gpucluster.metrics.cluster"]
    ):
        assert {name for name in module.__all__ if callable(getattr(module, name))} <= {*documented}


def test_algorithm_table_matches_estimators():
    text = (ROOT / "docs/algorithms.md").read_text("utf-8")
    rows = re.findall(r"^\| \[`(\w+)`\].* \| (yes|no) \| ([^|]+) \|$", text, re.MULTILINE)
    assert len(rows) == 9
    for name, predicts, sparse in rows:
        model = getattr(gpucluster, name)()
        assert hasattr(model, "predict") == (predicts == "yes"), name
        assert get_tags(model).input_tags.sparse == (sparse == "yes"), name
