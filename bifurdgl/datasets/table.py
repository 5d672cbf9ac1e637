"""Delimited text as people save it, read with every field as text."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from .dataset import DatasetError

Row = list[str]
Column = Any  # An Arrow array of text.

_SAMPLE_LINES, _SAMPLE_ROWS, _BLOCK_CHARACTERS, _LONGEST_ROW = 1000, 50, 2**22, 2**25
_MARKED = re.compile(r"^[ \t]*[#%].*", re.M)
# A quoted field, which may be cut off where the sample ends, continues its line.
_QUOTED = r'(?<![^\s,;|])("[^"]*")+(?![^\s,;|])|(?<=[\t,;|])"[^"]*\Z'
_LINE = re.compile(rf'([#%].*|({_QUOTED}|[^"\n]+|")*)\n?')
# A database's console draws rules in a table, and ends it with a count.
_FRAME = re.compile(r"^((?=.*--)[-+:|,; \t]+|\(\d+ rows?( affected)?\)|\d+ rows? in set.*)$", re.M)
_EMPTY = re.compile(rf'(?:""(?!")|[\s,;|])*|{_FRAME.pattern}')
# networkx ends a row with a Python dictionary.
_ATTRIBUTES = re.compile(r"(?<=[\s,;|])\{(?:'.*)?\}$", re.M)
_WORD = re.compile(r"(?!nan$|null$|None$).*[a-z]{2}")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
# An unquoted first or second field like this shows that its row was cut at the wrong character.
_MISCUT = re.compile(r"[\t;|]|^(?!\d{1,3}( \d{3})+[.,]\d+$)\d+ +\d+\b|^(?!-?[\d. ]+,\d+$).*,\S")
_TOO_LONG = (
    "only {} fields, as in the header or most rows; give every column a title, "
    "and quote a field that holds the separator"
)


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def filled_width(row: Row) -> int:
    return max((index + 1 for index, field in enumerate(row) if field), default=0)


class Table:
    """A text file. `sample` holds its first rows, and `read` parses all of it into `columns`."""

    def __init__(self, file: IO[str], is_header: Callable[[Row], bool], notes: list[str]) -> None:
        self._file, self.notes, self._marked_rows = file, notes, 0
        self._head = [line[0] for line in _LINE.finditer("".join(islice(file, _SAMPLE_LINES)))]
        if any("\0" in line for line in self._head):
            raise DatasetError("expected UTF-8 text, got zero bytes in it; save it as UTF-8")
        flat = (line.removesuffix("\n").replace("\n", " ") for line in self._head)
        lines = {i: line for i, line in enumerate(flat) if not _EMPTY.fullmatch(line)}
        unmarked = [line for line in lines.values() if not _MARKED.match(line)][:_SAMPLE_ROWS]
        unmarked = unmarked or [line for line in lines.values() if not re.match(r"\W+\s", line)]
        if not unmarked:
            raise DatasetError("expected rows of data, got none")
        self.separator = _choose_separator(unmarked, is_header)
        rows = [split(line, self.separator) for line in unmarked]
        self.usual_fields = _usual_fields(rows)
        rows = [row for row in rows if len(row) == self.usual_fields]
        rows = rows[len(rows) // 2 :]  # The upper half may hold titles.
        self.width = max(map(filled_width, rows))
        self.numeric = [i for i in range(self.width) if all(is_number(row[i]) for row in rows)]
        start = next(i for i, x in lines.items() if x == unmarked[0] or self._is_first_row(x))
        self.comments = [line for i, line in lines.items() if i < start]
        data = [(i, line) for i, line in lines.items() if i >= start and self._is_row(line)]
        if not data:
            raise DatasetError("expected rows of data, got only comments")
        self._sample_lines, self.sample_text = zip(*data[:_SAMPLE_ROWS], strict=True)
        self.sample = [split(line, self.separator) for line in self.sample_text]
        # Only between semicolons is 1,234 surely a fraction.
        fraction = r"-?[\d.]+,\d+" if self.separator == ";" else r"-?[\d.]+,(\d\d?|\d{4,})"
        fields = (field for row in self.sample for field in row if "," in field)
        self.has_decimal_commas = any(re.fullmatch(fraction, field) for field in fields)

    def _is_first_row(self, line: str) -> bool:
        """Above the data, prose is a comment even where it has the shape of a row."""
        first = split(line, self.separator)[0]
        is_prose = _MARKED.match(line) and (" " in first or 0 in self.numeric)
        return not is_prose and self._is_row(line)

    def _is_row(self, line: str) -> bool:
        """A line that starts with # or % is a comment, unless it has the shape of a row."""
        if not _MARKED.match(line):
            return True
        row = split(line, self.separator)
        return (
            self.width <= len(row)
            and 2 <= filled_width(row) <= self.usual_fields
            and row[0].strip("#%") != ""
            and not any(_WORD.match(row[i]) for i in self.numeric if 0 < i < len(row))
        )

    def read(self, first_row: int, titles: Row) -> None:
        """Parses from row `first_row` of the sample on. Short rows are filled with empty fields."""
        if first_row == len(self.sample):
            raise DatasetError("expected rows of data below the header, got none")
        self.titles, self.width = titles, len(titles) or self.width
        start = self._lines_read = self._sample_lines[first_row]
        rows = pa.concat_tables(self._blocks("".join(self._head[start:])))
        self.columns = rows.columns
        self._row_numbers = np.arange(start + 1, self._lines_read + 1, dtype=np.uint32)
        self.keep(reduce(pc.or_, (pc.not_equal(column, "") for column in self.columns)))
        for surplus in self.columns[self.width :]:
            self.refuse(pc.not_equal(surplus, ""), _TOO_LONG.format(self.width))
        del self.columns[self.width :]
        self.report("skipped {:,} lines above the data", start - bool(titles))
        self.report("took {:,} lines that start with # or % for rows", self._marked_rows)
        self.report("skipped {:,} empty or comment lines", len(rows) - len(self.columns[0]))

    def _blocks(self, text: str) -> Iterator[pa.Table]:
        # Arrow lets a stray quote swallow the rows below it, so it gets only well-quoted rows.
        ends, rest = f"{self.separator}\n", ""
        field = f'("([^"]|"")*" *|([^"{ends}][^{ends}]*)?)'
        whole_rows = f"^(({field}[{self.separator}])*{field}\n)*"
        while text := text + self._file.read(_BLOCK_CHARACTERS) + self._file.readline():
            text = text.removesuffix("\n") + "\n"
            if "#" in text or "%" in text:
                text = _MARKED.sub(self._blank_if_comment, text)
            if "--" in text or " row" in text:
                text = _FRAME.sub("", text)
            text = rest + _tidy(text, self.separator)
            rest = pc.replace_substring_regex(text, whole_rows, "").as_py() if '"' in text else ""
            if len(rest) > _LONGEST_ROW:
                break
            if rest != text:
                yield self._parse(text.removesuffix(rest))
            text = ""
        if rest:
            raise DatasetError(
                f"row {self._lines_read + 1:,}: expected quotes around whole fields, and any quote "
                f"inside them doubled, got {rest[:60]!r}"
            )

    def _blank_if_comment(self, line: re.Match[str]) -> str:
        is_row = self._is_row(line[0])
        self._marked_rows += is_row
        return line[0] if is_row else ""

    def _parse(self, text: str) -> pa.Table:
        """Arrow takes only rows of one length, so the others are mended and then put back."""
        count = max(self.width, self.usual_fields)
        rows, uneven = _read_csv(text, self.separator, count)
        if uneven:
            mended, _ = _read_csv("".join(map(self._mended, uneven)), self.separator, count)
            is_uneven = np.zeros(len(rows) + len(mended), bool)
            is_uneven[[row.number - 1 for row in uneven]] = True
            rows = pa.concat_tables([rows, mended]).take(is_uneven.argsort(kind="stable").argsort())
        self._lines_read += len(rows)
        return pa.table(list(map(pc.utf8_trim_whitespace, rows.columns)), rows.column_names)

    def _mended(self, row: arrow_csv.InvalidRow) -> str:
        if (surplus := row.actual_columns - row.expected_columns) < 0:
            return row.text + self.separator * -surplus + "\n"
        if empty_fields := re.search(f'([{self.separator}](""| *)){{{surplus}}}$', row.text):
            return row.text[: empty_fields.start()] + "\n"
        raise _bad_row(self._lines_read + row.number, _TOO_LONG.format(self.width), [row.text])

    def keep(self, is_kept: Any) -> None:
        self.columns = [column.filter(is_kept) for column in self.columns]
        self._row_numbers = self._row_numbers[np.asarray(is_kept)]

    def report(self, note: str, count: int) -> None:
        if count:
            self.notes.append(note.format(count))

    def refuse(self, bad: Any, expected: str, column: int | None = None) -> None:
        """Raises for the first row where `bad` holds, and shows that row or one field of it."""
        for index in np.flatnonzero(bad)[:1]:
            shown = self.columns if column is None else [self.columns[column]]
            got = [values[int(index)].as_py() for values in shown]
            raise _bad_row(self._row_numbers[index], expected, got)

    def name(self, column: int) -> str:
        """The column's title in quotes, or else its number."""
        return repr(self.titles[column]) if self.titles and self.titles[column] else f"{column + 1}"


def _bad_row(number: int, expected: str, got: Row) -> DatasetError:
    shown = ", ".join(repr(field[:40]) for field in got[:12])
    return DatasetError(f"row {number:,}: got {shown}, expected {expected}")


def _read_csv(text: str, separator: str, count: int) -> tuple[pa.Table, list[arrow_csv.InvalidRow]]:
    """The rows of `count` fields, every field as text, and the rows of any other length."""
    data, names, uneven = text.encode(), list(map(str, range(count))), []

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    reading = arrow_csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False)
    parsing = arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False)
    parsing.invalid_row_handler = set_aside
    as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    return arrow_csv.read_csv(pa.py_buffer(data), reading, parsing, as_text), uneven


def _tidy(text: str, separator: str) -> str:
    """Makes plain CSV: quotes networkx's attributes, and drops padding and remarks after a row."""
    if "{" in text:
        text = _ATTRIBUTES.sub(lambda found: '"{}"'.format(found[0].replace('"', "'")), text)
    if "#" in text:
        row = r'[^\s"#]+[ \t]+[^"#\n]*[^\s"#]' if separator == " " else r"[-\d.,;|\t ]*\d"
        text = re.sub(rf"(?m)^({row})[ \t]+# .*", r"\1", text)
    if separator == " ":
        text = text.replace("\t", " ")
        while "  " in text and '"' not in text:  # many times faster than the pattern below
            text = text.replace("  ", " ")
        text = text.replace(" \n", "\n").replace("\n ", "\n").removeprefix(" ")
    # Other padding is trimmed from the fields, which is faster.
    if ("  " in text or "\n " in f"\n{text}") if separator == " " else ' "' in text:
        # Quoted fields match too, and are put back as they are.
        padding = (
            rf'(?=[" ])(?:(?<![^{separator}\n "])("[^"\n]*")|(?<![^{separator}\n]) +| +(?=\n))'
        )
        text = re.sub(padding, lambda found: found[1] or "", text)
    return text


def split(line: str, separator: str) -> Row:
    """The fields of one line, for judging the layout of a file before it is parsed."""
    line = _tidy(line + "\n", separator)
    is_quoted = '"' in line and len(line) <= csv.field_size_limit()
    fields = next(csv.reader([line], delimiter=separator)) if is_quoted else line.split(separator)
    return [field.strip() for field in fields]


def _usual_fields(rows: list[Row]) -> int:
    return Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]


def _choose_separator(lines: list[str], is_header: Callable[[Row], bool]) -> str:
    """The separator of a known header, or else the one that leaves the first two fields whole."""

    def fit(separator: str) -> tuple[int, ...]:
        rows = [split(line, separator) for line in bare]
        body, usual = rows[len(rows) // 2 :], _usual_fields(rows)
        headers = [len(row) for row in rows[:10] if is_header(row) and len(row) >= usual - 1]
        # A title says nothing about the separator, and seldom starts with a digit.
        data = body + [row for row in rows if row[0][:1].isdigit()]
        return (
            2 * sum(len(row) > 1 for row in body) >= len(body),
            min(max(headers) - usual, 0) if headers else -2,
            not any(_MISCUT.search(field[:200]) for row in data for field in row[:2]),
            separator != " ",
            separator == "\t",
            all(len(row) == usual for row in body),
        )

    def hide_separators(quoted: re.Match[str]) -> str:
        return re.sub(r"[\s,;|]", "_", quoted[0])

    bare = [re.sub(r'"[^"]*"', hide_separators, _tidy(line, ",")) for line in lines]
    fits = {separator: fit(separator) for separator in "\t;,| "}
    best = [separator for separator in fits if fits[separator] == max(fits.values())]
    if not fits[best[0]][0] or len(best) > 1:
        raise DatasetError(
            "expected two or more fields in each row, divided by one of tab, semicolon, comma, bar "
            f"or spaces, got {lines[-1][:60]!r}; put quotes around a field that holds another"
        )
    return best[0]
