"""Where a table's data starts, and which column is which."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from .dataset import DatasetError, MissingColumnError
from .table import Row, Table, filled_width, is_number, split

_MAX_TITLE_ROWS = 10
# Graph databases write titles such as personId:ID(Person) and weight:float.
_ANNOTATION = re.compile(r"^\w+(?=:ID\b)|(?<=[:_]ID)\(.*\)$|(?i::(int|long|float|double|string))$")


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()


def titled(row: Row, patterns: Sequence[str]) -> list[int]:
    """The columns with the earliest of `patterns` as title, whatever its case and punctuation."""
    titles = [plain(_ANNOTATION.sub("", title)) for title in row]
    compiled = map(re.compile, patterns)
    found = ([i for i, title in enumerate(titles) if each.fullmatch(title)] for each in compiled)
    return next(filter(None, found), [])


def find_column(
    table: Table, option: str, given: str | None, patterns: Sequence[str] = ()
) -> int | None:
    """The column that `option` gave by its title or number, or else the one with a usual title."""
    if given is None:
        found = titled(table.titles, patterns)
    else:
        found = [i for i, title in enumerate(table.titles) if title == given]
        if not found and given.isdecimal() and 1 <= int(given) <= table.width:
            return int(given) - 1
        found = found or [i for i, title in enumerate(table.titles) if plain(title) == plain(given)]
    if len(found) > 1 or (given is not None and not found):
        got = f"{given!r}" if given is not None else f"{len(found)} titled {table.name(found[0])}"
        kind = MissingColumnError if option == "--features" and not found else DatasetError
        raise kind(
            f"{option}: expected the title or number of one column, got {got}; "
            f"the columns are {listed(table, range(table.width))}"
        )
    return found[0] if found else None


def listed(table: Table, columns: Sequence[int]) -> str:
    names = [table.name(column) for column in columns]
    if len(names) > 60:
        names[40:-19] = [f"{len(names) - 59:,} more"]
    return ", ".join(names)


def counts_rows(fields: Sequence[str]) -> bool:
    """Whether the fields are row numbers, from 0 or from 1."""
    return any(all(field == str(i) for i, field in enumerate(fields, first)) for first in (0, 1))


def read_below_header(
    table: Table,
    is_known: Callable[[Row], bool],
    is_header: Callable[[Row], bool],
    header: bool | None = None,
    *,
    named_rows: bool = False,
) -> None:
    """Reads the table. A row `is_known` by its titles; `is_header` judges any other first row.

    With `named_rows`, R may have written any names before the rows, and not only their numbers.
    """
    rows = table.sample

    def is_title(index: int) -> bool:
        row = rows[index]
        fits = table.width <= len(row) and 2 <= filled_width(row) <= table.usual_fields
        is_data = fits or is_number(row[0]) or recurs(table, row)
        return not is_data and not _has_row_names(table, index, named_rows)

    top = takewhile(lambda row: is_known(row) or not recurs(table, row), rows[:_MAX_TITLE_ROWS])
    known = [index for index, row in enumerate(top) if header is not False and is_known(row)]
    start = known[0] if known else next((i for i in range(len(rows)) if not is_title(i)), 0)
    if not known and header is None:
        # A title may have as many fields as the header below it.
        while (
            start + 2 < len(rows) and is_header(rows[start]) and _is_wordy(table, rows[start + 1])
        ):
            start += 1
    if known or (is_header(rows[start]) if header is None else header):
        # pandas leaves the title of its index empty, and calls it "Unnamed: 0" on reading it back.
        titles = [re.sub(r"^Unnamed: \d+$|^[#%]+\s*(?=\w)", "", title) for title in rows[start]]
        titles = [""] * _has_row_names(table, start, named_rows) + titles[: filled_width(titles)]
        return table.read(start + 1, titles)
    # SNAP and NumPy write the header as the last comment.
    titles = split(table.comments[-1].lstrip("#% \t"), table.separator) if table.comments else []
    if len(titles) != table.width:
        titles = " ".join(titles).split()
    is_usable = header is None and len(titles) == table.width and is_known(titles)
    return table.read(start, titles if is_usable else [])


def recurs(table: Table, row: Row) -> bool:
    """Whether a word in the row's first two fields is a name in another row, as no title is."""
    others = {field for other in table.sample if other != row for field in other[:2]}
    return filled_width(row) > 1 and any(f and f in others and not is_number(f) for f in row[:2])


def _is_wordy(table: Table, row: Row) -> bool:
    return table.numeric[:1] == [0] and not any(map(is_number, row))


def _has_row_names(table: Table, index: int, named_rows: bool) -> bool:
    """Whether this row is a header from R, which gives its column of row names no title."""
    header, below = table.sample[index], table.sample[index + 1 :]
    if not below or filled_width(header) != table.width - 1 or any(map(is_number, header)):
        return False
    names = [row[0] for row in below]
    is_quoted = table.sample_text[index].startswith('"') and table.sample_text[-1].startswith('"')
    is_plain = table.separator in " \t" and (named_rows or counts_rows(["0", *names]))
    return len(header) > 1 and len(set(names)) == len(names) and (is_quoted or is_plain)
