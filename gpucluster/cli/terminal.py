"""Terminal output. Control characters from input files are escaped before printing."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """Return `text` as one line, with control characters replaced by backslash escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def quote_text(text: str) -> str:
    return f'"{escape_control_characters(text if len(text) <= 60 else text[:57] + "...")}"'


def format_list(items: Iterable[str], max_items: int = 30) -> str:
    items = list(items)
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_diagnostic(severity: str, message: object) -> None:
    line = re.sub(r"\s*\n\s*", " ", str(message).strip())
    print(f"gpucluster: {severity}: {escape_control_characters(line)}", file=sys.stderr)


def get_verbosity() -> int:
    return int(sys.stderr.isatty())


def _get_display_width(text: str) -> int:
    wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide_count - sum(unicodedata.combining(character) > 0 for character in text)


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the table's lines, with the first column left-aligned and the others right-aligned."""
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padding = [
            " " * (width - _get_display_width(cell))
            for cell, width in zip(row, widths, strict=True)
        ]
        lines.append(
            "  ".join([row[0] + padding[0], *map(str.__add__, padding[1:], row[1:])]).rstrip()
        )
    return lines
