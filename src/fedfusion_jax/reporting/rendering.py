"""A table as text, Markdown, HTML or LaTeX, in which users' names stay text."""

import html
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import pandas as pd
from tabulate import tabulate

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # The braces keep TeX from taking these for a ligature, or for an argument of \\ or a rule.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "²": r"$^2$",
        "ε": r"$\varepsilon$",
    }
)
_FLOAT = r"""% Needs \usepackage{booktabs,graphicx}
\begin{table}
\centering\small
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
"""


@dataclass(frozen=True)
class Table:
    """Plain, unescaped text. Column `name_column` holds names, and the others numbers."""

    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    name_column: int = 0
    bold: Collection[tuple[int, int]] = ()  # the row and column of each best value
    protocol: str = ""  # how it was measured, for a table that is read apart from its run

    def text(self) -> str:
        """Aligned columns for a terminal."""
        return "\n".join([self._tabulate(one_line, "{}", "plain"), "", *map(one_line, self.notes)])

    def markdown(self) -> str:
        """A GitHub-flavoured Markdown table, followed by the notes."""
        notes = (f"- {_markdown(note)}" for note in self.notes)
        return "\n".join([self._tabulate(_markdown, "**{}**", "pipe"), "", *notes]) + "\n"

    def html(self) -> str:
        """A `table` element, without the notes."""
        return self._tabulate(
            lambda cell: html.escape(one_line(cell)), "<strong>{}</strong>", "unsafehtml"
        )

    def latex(self) -> str:
        """A `table` float, shrunk if wider than the line, with a caption."""
        header, *rows = (
            [_latex(cell, number=at != self.name_column) for at, cell in enumerate(row)]
            for row in [self.header, *self.rows]
        )
        rows = self._emphasised(rows, r"\textbf{{{}}}")
        columns = "".join(side[0] for side in self._sides)
        body = pd.DataFrame(rows, columns=header).to_latex(index=False, column_format=columns)
        caption = _latex(" ".join([self.protocol, *self.notes]).strip())
        return f"{_FLOAT}{body.strip()}}}\n\\caption{{{caption}}}\n\\end{{table}}\n"

    @property
    def _sides(self) -> list[str]:
        return ["left" if at == self.name_column else "right" for at in range(len(self.header))]

    def _emphasised(self, rows: list[list[str]], bold: str) -> list[list[str]]:
        return [
            [
                bold.format(cell) if (at, column) in self.bold else cell
                for column, cell in enumerate(row)
            ]
            for at, row in enumerate(rows)
        ]

    def _tabulate(self, escape: Callable[[str], str], bold: str, style: str) -> str:
        header, *rows = ([*map(escape, row)] for row in [self.header, *self.rows])
        rows = self._emphasised(rows, bold)
        return tabulate(rows, header, style, disable_numparse=True, colalign=rows and self._sides)


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _markdown(text: str) -> str:
    # Brackets make a link only before "(", so intervals stay readable in the source.
    return re.sub(r"[\\`*_<>|$~&]|(?<=\])\(|^[#+-](?!\d)", r"\\\g<0>", one_line(text))


def _latex(text: str, number: bool = False) -> str:
    escaped = one_line(text).translate(_LATEX)
    return re.sub(r"[+-](?=\d)", r"$\g<0>$", escaped) if number else escaped.replace("--", "-{}-{}")
