"""Generate the derived parts of the documentation: `python docs/generate.py`.

api.md is built from the docstrings, and images/algorithms.png from the first notebook.
"""

import base64
import functools
import importlib
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

DOCS = Path(__file__).parent

MODULES = [
    "gpucluster.cluster",
    "gpucluster.metrics",
    "gpucluster.plots",
    "gpucluster",
    "gpucluster.persistence",
    "gpucluster.quantize",
    "gpucluster.selection",
]
"""A name is documented under the first of these modules that exports it."""

_INTERNAL_METHODS = {"compute_score", "compute_row_scores", "read_input"}  # the scorers' hooks
_WIDTH = 100
_SECTION_HEADING = re.compile(r"\n+(\w[\w ]*)\n-{3,}\n")

_INTRODUCTION = """\
# API reference

<!-- Written by generate.py from the docstrings. Edit those, and run it again. -->

The estimators of `gpucluster.cluster` are also in `gpucluster`, and the scores of
`gpucluster.metrics` also in `gpucluster.metrics.cluster`. Estimators inherit `get_params` and
`set_params` from scikit-learn, and those with `transform` also `set_output`. In shapes, `n` counts
rows and `d` features."""


def _to_markdown(text: str) -> str:
    """Join docstring prose into one line, escaping Markdown syntax outside of code spans."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [re.sub(r"(<|\*\*|\$)", r"\\\1", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def _format_table(heading: str, rows: list[tuple[str, str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


def _iter_entries(section: str) -> Iterator[tuple[str, str]]:
    """Yield a table row for each `name : type` entry of a numpydoc section."""
    for entry in re.split(r"\n(?=\S)", section.strip()):
        head, _, description = entry.partition("\n")
        names, _, type_text = head.partition(" : ")
        type_text = re.sub(r"(^|, )default=.*", "", type_text)  # the signature shows it
        names = ", ".join(f"`{name}`" for name in names.split(", "))
        yield names, _to_markdown(f"({type_text}) {description}" if type_text else description)


def _iter_paragraphs(text: str) -> Iterator[str]:
    for paragraph in text.strip().split("\n\n"):
        is_list = re.match(r"\s|- |\d\. ", paragraph)
        yield paragraph if is_list else _to_markdown(paragraph)


def _render_docstring(member: Any) -> Iterator[str]:
    text, *sections = _SECTION_HEADING.split(inspect.cleandoc(member.__doc__))
    yield from _iter_paragraphs(text)
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Parameters", "Attributes", "Returns"):
            yield _format_table(title, list(_iter_entries(section)))
        elif title != "Examples":
            yield from _iter_paragraphs(section)


def _format_signature(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    return re.sub(r'<(?:class "|function )([\w.]+)[^>]*>', r"\1", text)


def _iter_members(owner_class: type) -> Iterator[tuple[str, str]]:
    """Yield the methods and properties that gpucluster documents, without their sections."""
    project_bases = [
        base for base in owner_class.__mro__ if base.__module__.startswith("gpucluster")
    ]
    for name in dir(owner_class):
        if name[0] == "_" or name in _INTERNAL_METHODS or re.fullmatch(r"set_\w+", name):
            continue
        versions = [vars(base)[name] for base in project_bases if name in vars(base)]
        versions = [v for v in versions if not getattr(v, "__module__", "").startswith("sklearn")]
        docstring = next(filter(None, (version.__doc__ for version in versions)), "")
        text = _to_markdown(_SECTION_HEADING.split(inspect.cleandoc(docstring))[0])
        if name.startswith("fit_") and not versions:
            yield f"`{name}(X)`", "Inherited from scikit-learn."
        elif text and isinstance(versions[0], FunctionType | classmethod):
            yield f"`{_format_signature(name, getattr(owner_class, name))}`", text
        elif text and isinstance(versions[0], property | functools.cached_property):
            yield f"`{name}`", text


def _render_entry(name: str, member: Any) -> Iterator[str]:
    yield f"### {name}"
    if not (inspect.isclass(member) and issubclass(member, Exception)):
        lines = textwrap.fill(_format_signature(name, member), _WIDTH, subsequent_indent="    ")
        yield f"```text\n{lines}\n```"
    yield from _render_docstring(member)
    if inspect.isclass(member) and (members := list(_iter_members(member))):
        yield _format_table("Members", members)


def render_api_reference() -> str:
    index = ["| Module | Names |", "|---|---|"]
    body = []
    seen = set()
    for module in map(importlib.import_module, MODULES):
        members = {name: getattr(module, name) for name in module.__all__ if name not in seen}
        members = {name: member for name, member in members.items() if callable(member)}
        seen.update(members)
        body.append(f"## {module.__name__}")
        links = []
        for name in sorted(members, key=lambda name: (name.islower(), name.lower())):
            # A heading that differs from an earlier one only in case gets a numbered anchor.
            has_uppercase_homonym = name.islower() and name.upper() in members
            links.append(f"[`{name}`](#{name.lower()}{'-1' * has_uppercase_homonym})")
            body.extend(_render_entry(name, members[name]))
        index.append(f"| `{module.__name__}` | {', '.join(links)} |")
    return "\n\n".join([_INTRODUCTION, "\n".join(index), *body]) + "\n"


def extract_tour_image() -> bytes:
    notebook = json.loads((DOCS.parent / "notebooks" / "1-algorithms.ipynb").read_bytes())
    outputs = [out.get("data", {}) for cell in notebook["cells"] for out in cell.get("outputs", [])]
    return base64.b64decode(next(data["image/png"] for data in outputs if "image/png" in data))


if __name__ == "__main__":
    (DOCS / "api.md").write_text(render_api_reference(), encoding="utf-8", newline="\n")
    (DOCS / "images" / "algorithms.png").write_bytes(extract_tour_image())
