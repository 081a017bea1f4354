"""Bytes as text, and delimited text as rows, however an editor or a spreadsheet saved them."""

import csv
import functools
import io
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import chardet

from fedfusion_jax.errors import InputError

WINDOWS = "Windows-1252"
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WINDOWS)
_DELIMITERS = ["\t", ";", "|", ",", " "]  # the later ones are likelier to be part of a name
_HEADER_WITHIN = 100  # lines
_QUOTED = re.compile(r'"([^"]|"")*"')

Row = tuple[int, list[str]]  # the line on which a row starts, and its cells


def decode(path: Path, data: bytes) -> tuple[str, str]:
    """The text in `data`, and the name of its encoding. `path` is for messages."""
    data = data.rstrip(b"\x1a")  # DOS's end-of-file mark
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    encoding = found["encoding"] or "utf-8"
    text = data.decode(encoding, errors="replace")
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise InputError(f"{path}, line {line}: a zero byte is not text. Save it as UTF-8.")
    # The second pattern is an accented letter of UTF-8, as Windows-1252 garbles it.
    garbled = not text.isascii() and re.search("Ã[¡-¿]" if encoding == WINDOWS else "\ufffd", text)
    if garbled and "\ufffd".encode() not in data:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(
            f"{path}, line {line}: the text is truncated, or changes its encoding. "
            "Save the file again as UTF-8."
        )
    return text, encoding


def split_lines(text: str) -> list[str]:
    """Split `text` at LF, CRLF and CR only. `str.splitlines` also splits at U+2028 and others."""
    return re.split(r"\r*\n|\r", text)


@functools.lru_cache(2**16)
def key(name: str) -> str:
    """What two spellings of a column's name have in common."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\u200b\u2060\ufeff-]", "", name) or name


def iterate_rows(
    path: Path, text: str, names: Sequence[str], width: int = 0, padded: bool = False
) -> tuple[Iterator[Row], str]:
    """The rows from the header on, one at a time, and their delimiter.

    The header is the row with all of `names`, compared by `key`, and at least `width` cells.
    Without one, the rows begin below any title, and the caller says what is lacking.
    Cells are as written, except that `padded` drops the spaces before a cell and around its quotes.
    """
    content = (text.replace("\r\r\n", "\n") if "\r" in text else text).encode()

    def lines(first: int = 1) -> Iterator[str]:
        return islice(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), first - 1, None)

    head = list(islice(lines(), _HEADER_WITHIN))
    if not "".join(head).strip():
        raise InputError(f"{path} is empty. It needs a header row and rows below it.")
    csv.field_size_limit(2**31 - 1)
    first, delimiter = _header(head, names, width)
    quoted = '"' in text and (delimiter != "\t" or not _has_bare_quotes(lines(first)))
    return _rows(path, lines(first), first, delimiter, quoted, padded), delimiter


def _header(head: list[str], names: Sequence[str], width: int) -> tuple[int, str]:
    """The line that is likeliest to be the header, and its delimiter."""
    wanted = set(map(key, names))
    lines = {n: line for n, line in enumerate(head, 1) if line.strip()}
    usual = statistics.median_low(len(re.findall("[,;\t|]", line)) + 1 for line in lines.values())
    naming = {n: line for n, line in lines.items() if names and key(names[0]) in key(line)}

    def rank(number: int) -> tuple[tuple[bool, ...], int, str]:
        line = lines[number]
        alone = width == 1 or key(line) in wanted  # a table of one column
        delimiter = "," if alone else _delimiter(line, wanted, width)
        row = _split(line, delimiter)
        cells = [key(cell) for cell in row if cell.strip()]
        named = bool(naming) and wanted <= set(cells)
        # A title is narrower than the table, or padded to its width with empty cells.
        wide = len(row) >= width if width else len(cells) > 1 and 2 * len(cells) > usual
        return (named, delimiter != " " and len(row) > 1, wide or alone), -number, delimiter

    _, number, delimiter = max(map(rank, naming or islice(lines, 20)))
    return -number, delimiter


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _delimiter(line: str, wanted: set[str], width: int) -> str:
    naming = [mark for mark in _DELIMITERS if wanted <= set(map(key, _split(line, mark)))]
    line = _QUOTED.sub("cell", line.strip(" \r\n")).replace("'", "")
    possible = [mark for mark in naming or _DELIMITERS if line.count(mark) >= max(1, width - 1)]
    sniffer = csv.Sniffer()
    sniffer.preferred = _DELIMITERS
    return sniffer.sniff(line.replace('"', ""), "".join(possible)).delimiter if possible else ","


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Whether a TSV file has no quoting, though a sentence in it begins with a quotation mark."""
    widths, bare = set(), False
    for cells in (line.split("\t") for line in lines if line.strip()):
        widths.add(len(cells))
        opened = (cell.strip() for cell in cells if cell.lstrip().startswith('"'))
        bare = bare or not all(map(_QUOTED.fullmatch, opened))
    return bare and len(widths) == 1


def _rows(
    path: Path, lines: Iterable[str], first: int, delimiter: str, quoted: bool, padded: bool
) -> Iterator[Row]:
    if padded and quoted:  # Strictness detects a quote that never closes, but it rejects `"a" ,`.
        padding = re.compile(rf'" +(?={re.escape(delimiter)}|\s*$)')
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    quote = '"' if quoted else None
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=padded, quotechar=quote, strict=True
    )
    line = first
    try:
        for cells in reader:
            if cells:
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quoted value does not end properly ({error}). Close the "
            'quote, write a quotation mark inside it as "", or check if the file is truncated.'
        ) from None
