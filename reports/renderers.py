"""A formatted table, and its CSV, Markdown and LaTeX renderers. Each escapes the cell text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import NamedTuple


class Span(NamedTuple):
    text: str
    is_bold: bool = False


Cell = str | Sequence[Span]


def to_spans(cell: Cell) -> Sequence[Span]:
    return [Span(cell)] if isinstance(cell, str) else cell


@dataclass
class Table:
    name: str  # the stem of its file names
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    text_column_count: int = 1  # the leading non-numeric columns
    notes: list[str] = field(default_factory=list)
    separator_index: int | None = None  # the index of the first row of a second section

    def render_cells(self, escape: Callable[[str], str], bold_template: str = "{}") -> list[list[str]]:
        """The header and the rows, with each span passed through `escape`."""

        def render_span(span: Span) -> str:
            return bold_template.format(escape(span.text)) if span.is_bold else escape(span.text)

        rows: list[Sequence[Cell]] = [self.header, *self.rows]
        return [["".join(map(render_span, to_spans(cell))) for cell in row] for row in rows]


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]], id_column: int | None = None) -> str:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.

    A plain id, such as CMU-MOSEI's -3g5yACwYnA$_$10, cannot call a function, so it stays unescaped as a join key.
    """

    def escape_formula(column: int, cell: object) -> object:
        if not isinstance(cell, str) or re.fullmatch(r"[\w$.-]+" if column == id_column else r"-[\d.]+", cell):
            return cell
        return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) else cell

    buffer = io.StringIO()
    csv.writer(buffer).writerows(starmap(escape_formula, enumerate(row)) for row in [header, *rows])
    return buffer.getvalue()


def render_csv(table: Table) -> str:
    header, *rows = table.render_cells(str)
    return format_csv(header, rows)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.splitlines()))


def render_markdown(table: Table) -> str:
    header, *rows = table.render_cells(_escape_markdown, "**{}**")
    alignments = [":--" if column < table.text_column_count else "--:" for column in range(len(header))]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows])
    return "\n\n".join([_escape_markdown(table.caption), grid, *map(_escape_markdown, table.notes)]) + "\n"


_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{
            character: f"{{{character}}}" for character in "[]*"
        },  # after a row terminator, LaTeX would parse them as its options
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        "–": "--",
        "\n": " ",
    }
)


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def render_latex(table: Table) -> str:
    header, *rows = [" & ".join(row) + r" \\" for row in table.render_cells(_escape_latex, r"\textbf{{{}}}")]
    if table.separator_index:
        rows.insert(table.separator_index, r"\midrule")
    column_spec = "l" * table.text_column_count + "r" * (len(table.header) - table.text_column_count)
    lines = [
        r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a wide table shrinks to fit.",
        r"\begin{table}[t]",
        r"\centering\small\providecommand{\resizebox}[3]{#3}",
        rf"\caption{{{_escape_latex(' '.join([table.caption, *table.notes]))}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{column_spec}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


RENDERERS = {".csv": render_csv, ".md": render_markdown, ".tex": render_latex}
