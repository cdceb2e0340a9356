"""The result table, which is stored as JSON and rendered as Markdown."""

from typing import Any, NotRequired, TypeAlias, TypedDict


class Measurement(TypedDict):
    value: float
    target: NotRequired[float]
    is_met: NotRequired[bool]
    is_lower_bound: NotRequired[bool]
    format: NotRequired[str]  # overrides the column's format
    unit: NotRequired[str]


Cell: TypeAlias = Measurement | float | str | None
"""A string is a label, or the reason why there is no measurement."""


class Column(TypedDict):
    """A format is "text", "milliseconds", "speedup" or a Python format specification."""

    name: str
    format: str
    target_format: NotRequired[str]


class Table(TypedDict):
    columns: list[Column]
    rows: list[list[Cell]]
    mean_speedup: NotRequired[Measurement]
    time_growth: NotRequired[Measurement]
    memory_growth: NotRequired[Measurement]


def make_column(name: str, value_format: str = "text", target_format: str = "") -> Column:
    column = Column(name=name, format=value_format)
    if target_format:
        column["target_format"] = target_format
    return column


def get_value(cell: Cell) -> float | None:
    if isinstance(cell, dict):
        return cell["value"]
    return None if isinstance(cell, str) else cell


def _format_number(value: float, value_format: str) -> str:
    if value_format == "milliseconds":
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    if value_format == "speedup":
        return f"**{value:.2f}**" if value < 1 else f"{value:,.{1 if value < 10 else 0}f}"
    return format(value, value_format)


def format_cell(cell: Cell, column: Column) -> str:
    """A missed target is bold."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    fields: Any = cell if isinstance(cell, dict) else {"value": cell}
    text = _format_number(fields["value"], fields.get("format", column["format"]))
    if fields.get("is_lower_bound"):
        text = f">{text}"
    if "unit" in fields:
        text = f"{text} {fields['unit']}"
    if "target" not in fields:
        return text
    target = _format_number(fields["target"], column.get("target_format", column["format"]))
    return f"{text} ({target})" if fields["is_met"] else f"**{text}** ({target}, missed)"


def render_header(columns: list[Column]) -> str:
    names = " | ".join(column["name"] for column in columns)
    alignments = "|".join("---" if column["format"] == "text" else "--:" for column in columns)
    return f"| {names} |\n|{alignments}|"


def render_row(row: list[Cell], columns: list[Column]) -> str:
    cells = (format_cell(cell, column) for cell, column in zip(row, columns, strict=True))
    return f"| {' | '.join(cells)} |"


def render_summary(table: Table) -> list[str]:
    """Return the paragraphs below the table, each with a leading blank line."""
    paragraphs = []
    if "mean_speedup" in table:
        mean = format_cell(table["mean_speedup"], make_column("", ".2f", "g"))
        paragraphs.append(f"\nGeometric mean of the ratios: {mean}.")
    if "time_growth" in table:
        column = make_column("", ".1f", "g")
        time = format_cell(table["time_growth"], column)
        memory = format_cell(table["memory_growth"], column)
        paragraphs.append(f"\nTime grows by a factor of {time}, and memory by {memory}.")
    return paragraphs


def render_table(table: Table) -> str:
    rows = (render_row(row, table["columns"]) for row in table["rows"])
    return "\n".join([render_header(table["columns"]), *rows, *render_summary(table)])
