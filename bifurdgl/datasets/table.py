"""Delimited text as people save it, read with every field as text."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .dataset import DatasetError

Row = list[str]
Column = Any  # An Arrow array of text.

_SAMPLE_LINES, _SAMPLE_ROWS, _BLOCK_CHARACTERS = 1000, 50, 2**22
_MARKED = re.compile(r"^[ \t]*[#%].*", re.M)
_EMPTY = re.compile(r'(?:""|[\s,;|])*')
_ATTRIBUTES = re.compile(r"(?<=[\s,;|])\{(?:'.*)?\}$", re.M)
_WORD = re.compile(r"(?!nan$|null$|None$).*[a-z]{2}")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
# An unquoted first or second field like this shows that its row was cut at the wrong character.
_MISCUT = re.compile(r"[\t;|]|^(?!\d{1,3}( \d{3})+[.,]\d+$)\d+ +\d+\b|^(?!-?[\d. ]+,\d+$).*,\S")


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def filled_width(row: Row) -> int:
    return max((index + 1 for index, field in enumerate(row) if field), default=0)


class Table:
    """A text file. `sample` holds its first rows, and `read` parses all of it into `columns`."""

    def __init__(self, file: IO[str], is_header: Callable[[Row], bool], notes: list[str]) -> None:
        self._file, self.notes = file, notes
        self._head = "".join(islice(self._file, _SAMPLE_LINES))
        if "\0" in self._head:
            raise DatasetError("expected UTF-8 text, got zero bytes in it; save it as UTF-8")
        lines = {
            i: line for i, line in enumerate(self._head.split("\n")) if not _EMPTY.fullmatch(line)
        }
        unmarked = [line for line in lines.values() if not _MARKED.match(line)][:_SAMPLE_ROWS]
        unmarked = unmarked or [line for line in lines.values() if not re.match(r"\W+\s", line)]
        if not unmarked:
            raise DatasetError("expected rows of data, got none")
        self.separator = _choose_separator(unmarked, is_header)
        rows = [split(line, self.separator) for line in unmarked]
        self.usual_fields = _usual_fields(rows)
        rows = [row for row in rows[len(rows) // 2 :] if len(row) == self.usual_fields] or rows
        self.width = min(self.usual_fields, max(map(filled_width, rows)))
        self.numeric = [
            i for i in range(self.width) if all(is_number("".join(row[i : i + 1])) for row in rows)
        ]
        start = next(
            i for i, line in lines.items() if line == unmarked[0] or self._is_first_row(line)
        )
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
            and not any(_WORD.match(row[i]) for i in self.numeric if i)
        )

    def read(self, first_row: int, titles: Row) -> None:
        """Parses from row `first_row` of the sample on. Short rows are filled with empty fields."""
        if first_row == len(self.sample):
            raise DatasetError("expected rows of data below the header, got none")
        self.titles, self.width = titles, len(titles) or self.width
        line = self._sample_lines[first_row]
        *above, self._head = self._head.split("\n", line)
        self._counts = Counter({"skipped {:,} lines above the data": len(above) - bool(titles)})
        blocks, numbers = [], []
        for text in self._blocks():
            fields, sizes = self._parse(self._without_comments(text), line)
            block, kept = self._columns(fields, sizes, line)
            blocks.append(block)
            numbers.append((kept + line + 1).astype(np.uint32))
            line += len(sizes)
        self.columns = [pa.chunked_array(chunks) for chunks in zip(*blocks, strict=True)]
        self._row_numbers = np.concatenate(numbers)
        self.notes += [note.format(count) for note, count in self._counts.items() if count > 0]

    def _blocks(self) -> Iterator[str]:
        text = self._head
        while text := text + self._file.read(_BLOCK_CHARACTERS) + self._file.readline():
            # A quoted field may hold line ends, and must not be cut in two.
            for line in islice(self._file, _SAMPLE_LINES * (text.count('"') % 2)):
                text += line
                if line.count('"') % 2:
                    break
            yield text.removesuffix("\n")
            text = ""

    def _without_comments(self, text: str) -> str:
        def blank_comment(line: re.Match[str]) -> str:
            is_row = self._is_row(line[0])
            self._counts["took {:,} lines that start with # or % for rows"] += is_row
            return line[0] * is_row

        return _MARKED.sub(blank_comment, text) if "#" in text or "%" in text else text

    def _parse(self, text: str, line: int) -> tuple[Column, np.ndarray]:
        """Every field, and the number of fields in each row."""
        text = _tidy(text, self.separator)
        # Arrow is three times as fast, where no quotes hold a separator, a line end or a quote.
        ends = f"{self.separator}\n"
        field = f'("[^"{ends}]+"|[^"{ends}]*)'
        if (
            '"' not in text
            or pc.match_substring_regex(text, f"^({field}[{ends}])*{field}$").as_py()
        ):
            lines = pc.split_pattern(
                pa.array([text.replace('"', "")], pa.large_string()), "\n"
            ).values
            if self.separator == " ":
                rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
            else:
                rows = pc.split_pattern(lines, self.separator)
            return rows.values, np.diff(rows.offsets)
        fields, sizes = [], []
        stream = io.StringIO(text + "\n")
        try:
            for row in csv.reader(
                stream, delimiter=self.separator, skipinitialspace=True, strict=True
            ):
                fields += row
                sizes.append(len(row))
        except csv.Error as error:
            raise DatasetError(
                f"row {line + len(sizes) + 1:,}: expected quotes around whole fields ({error})"
            ) from error
        return pa.array(fields, pa.large_string()), np.array(sizes)

    def _columns(self, fields: Column, sizes: np.ndarray, line: int) -> tuple[Column, np.ndarray]:
        """The columns of the rows that are not empty, and the positions of those rows."""
        fields = pc.utf8_trim_whitespace(fields)
        rows, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
        filled = np.flatnonzero(pc.binary_length(fields))
        if (beyond := rows[filled[filled - starts[rows[filled]] >= self.width]]).size:
            got = fields.slice(starts[beyond[0]], sizes[beyond[0]]).to_pylist()
            raise _bad_row(line + beyond[0] + 1, f"only {self.width} fields", got)
        kept = np.flatnonzero(np.bincount(rows[filled], minlength=1))
        self._counts["skipped {:,} empty or comment lines"] += len(sizes) - len(kept)
        starts, sizes = starts[kept], sizes[kept]
        wanted = (pa.array(starts + i, mask=sizes <= i) for i in range(self.width))
        return [fields.take(positions).fill_null("") for positions in wanted], kept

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


def _tidy(text: str, separator: str) -> str:
    """Drops padding and remarks after a row, and makes one field of networkx's attributes."""
    if "{" in text:
        text = _ATTRIBUTES.sub(lambda found: '"{}"'.format(found[0].replace('"', "'")), text)
    if "#" in text:
        row = r'[^\s"#]+[ \t]+[^"#\n]*[^\s"#]' if separator == " " else r"[-\d.,;|\t ]*\d"
        text = re.sub(rf"(?m)^({row})[ \t]+# .*", r"\1", text)
    if separator == " ":
        return text.replace("\t", " ")
    return (
        re.sub(rf'(?m)" +(?=[{separator}]|$)', '"', text) if '"' in text and '" ' in text else text
    )


def split(line: str, separator: str) -> Row:
    """The fields of one line, for judging the layout of a file."""
    line = _tidy(line, separator).strip(" ")
    if '"' not in line or len(line) > csv.field_size_limit():
        return [field.strip() for field in line.split(None if separator == " " else separator)]
    return [f.strip() for f in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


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
