"""What a column of text means: names, numbers or vectors. All of its values decide together."""

from __future__ import annotations

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .table import Column, Table

MISSING = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N"]
NO_NUMBER = [*MISSING, "None", "none", "na", "?", "-", "."]
_EXPONENT = r"-?\d(\.\d+)?[eE]\+\d\d"
# pandas writes 7 as 7.0, and NumPy as 7.000e+00. R writes 7 as 7, but 100000 as 1e+05.
_WHOLE_FLOATS = (rf"-?\d+\.0+|{_EXPONENT}", rf"0|-?[1-9]\d*|{_EXPONENT}")
_SCIENTIFIC = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf(inity)?))"
_GROUPED = r"[-+]?[1-9]\d{0,2}([, '’\x{a0}\x{202f}]\d{3})+(\.\d*)?"
_WITH_POINT = f"{_SCIENTIFIC}|{_GROUPED}"
_WITH_COMMA = _WITH_POINT.replace(r"\.", ",").replace("[, ", "[. ")
SCALAR = f"{_WITH_POINT}|{_WITH_COMMA}"
_BRACKETED = rf"[\[({{]\s*{_SCIENTIFIC}([,\s]+{_SCIENTIFIC})*,?\s*[\])}}]"
_VECTOR = f"{_BRACKETED}|{_SCIENTIFIC}(, ?{_SCIENTIFIC})+"
_UNITS = {"%": 0.01, "$": 1, "€": 1, "£": 1}


def matches(values: Column, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(values, f"^({pattern})$").fill_null(False))


def all_match(values: Column, pattern: str) -> bool:
    """Whether every value that is not null matches. The first few usually settle it."""
    parts = (part.drop_null() for part in (values[:100], values))
    return all(matches(part, pattern).all() for part in parts)


def without(values: Column, missing: list[str]) -> Column:
    return pc.if_else(pc.is_in(values, pa.array(missing, values.type)), None, values)


def typed(values: Column) -> Column:
    """Integers where that changes no spelling, so that 9 sorts before 10; otherwise the text."""
    if all_match(values[:100], r"-?\d+"):
        with contextlib.suppress(pa.ArrowInvalid):
            if (integers := values.cast(pa.int64())).cast(values.type).equals(values):
                return integers
    return values


def names(table: Table, column: int, values: Column) -> Column:
    """The names as `typed`, or as integers if a program wrote a column of them as floats."""
    values = typed(values)
    if values.type != pa.int64() and any(all_match(values, form) for form in _WHOLE_FLOATS):
        with contextlib.suppress(pa.ArrowInvalid):  # Arrow refuses to cut off a fraction.
            integers = values.cast(pa.float64()).cast(pa.int64())
            is_exact = pc.max(pc.abs(integers)).as_py() < 2**53
            if is_exact and pc.count_distinct(integers) == pc.count_distinct(values):
                table.notes.append(f"read the floats of column {table.name(column)} as integers")
                return integers
    return values


def node_names(table: Table, column: int) -> Column:
    """Excel shows a long id as 1.23457E+11 and saves it so, which would merge nodes."""
    if pc.any(pc.match_substring(table.columns[column], "E+1")).as_py():
        is_rounded = matches(table.columns[column], r"\d\.\d{1,5}E\+1[1-9]")
        table.refuse(is_rounded, "a name that no spreadsheet has rounded; keep ids as text", column)
    return names(table, column, table.columns[column])


def folded(values: Column) -> Column:
    """The values without the differences that are easily overlooked."""
    if not pc.all(pc.string_is_ascii(values)).as_py():
        values = pc.utf8_normalize(values, "NFKC")
    return pc.replace_substring_regex(pc.utf8_lower(values), r"\.0+$", "")


def split_list(field: str) -> list[str]:
    """The items of art|news, or of ['art', 'news'] as Python prints it."""
    if not (bracketed := re.fullmatch(r"[\[{](.*)[\]}]", field)):
        return re.split(r"\s*[,;|]\s*", field)
    return [item.strip(" '\"") for item in bracketed[1].split(",") if item]


def are_measures(values: Column) -> bool:
    """Whether most values are numbers or vectors, and not only whole numbers."""
    values, _ = _without_unit(values)
    numeric = values.filter(matches(values, f"{SCALAR}|{_VECTOR}"))
    has_fractions = matches(numeric, r".*(\.\d*[1-9]|[,\[(]|[eE]-).*").any()
    return 2 * len(numeric) > len(values) and bool(has_fractions)


def _without_unit(values: Column) -> tuple[Column, float]:
    """The values without a sign such as % or $ that all of them carry, and the factor for it."""
    for unit, factor in _UNITS.items():
        if all_match(values, rf"-?[{unit}].*\d|.*\d[ \x{{a0}}]?[{unit}]"):
            return pc.utf8_trim_whitespace(pc.replace_substring(values, unit, "")), factor
    return values, 1


def numbers(table: Table, column: int, remedy: str, strict: bool = False) -> np.ndarray | None:
    """The column as (rows, 1), or (rows, length) for vectors, with NaN for gaps.

    It is None if most values are text, unless `strict`. Text among numbers is refused.
    """
    values = without(table.columns[column], NO_NUMBER)
    present, place = np.asarray(values.is_valid()), f"in column {table.name(column)}; {remedy}"
    if not present.any():
        return None
    try:
        parsed = _floats(values)
    except pa.ArrowInvalid:
        values, factor = _without_unit(pc.replace_substring(pc.utf8_lower(values), "−", "-"))
        for word, digit in (("true", "1"), ("false", "0")):
            values = pc.if_else(pc.equal(values, word), digit, values)
        point, comma, vector = (matches(values, p) for p in (_WITH_POINT, _WITH_COMMA, _VECTOR))
        if not strict and 2 * (point | comma | vector).sum() <= present.sum():
            return None
        is_scalar = point[present].all() or comma[present].all()
        if vector[present].all() and (not is_scalar or all_match(values, "[01],[01]")):
            parsed = _vectors(table, column, values, place)
        else:
            parsed = factor * _scalars(table, column, values, point, comma, place)
    else:
        # Beside decimal commas, a point before three digits divides thousands.
        could_be_grouped = table.has_decimal_commas and all_match(values, _WITH_COMMA)
        if could_be_grouped and matches(values, r".*\..*").any():
            table.notes.append(f"took the points in column {table.name(column)} for thousands")
            parsed = _floats(pc.replace_substring(values, ".", ""))
    too_large = (np.abs(parsed) > np.finfo(np.float32).max).any(axis=1)
    table.refuse(too_large, f"a finite float32 number {place}", column)
    return parsed


def _floats(values: Column) -> np.ndarray:
    return np.asarray(values.cast(pa.float64()))[:, None]


def _scalars(
    table: Table, column: int, values: Column, point: np.ndarray, comma: np.ndarray, place: str
) -> np.ndarray:
    present, has_commas = np.asarray(values.is_valid()), table.has_decimal_commas
    if point[present].all() and comma[present].all() and not has_commas:
        unclear = matches(values, ".*,.*")
        table.refuse(unclear, f"a decimal point and no thousands separator {place}", column)
    uses_comma = (comma.sum(), has_commas) > (point.sum(), False)
    example = "1234,5" if uses_comma else "1234.5"
    bad = present & ~(comma if uses_comma else point)
    table.refuse(bad, f"a number such as {example} {place}", column)
    if uses_comma:
        values = pc.replace_substring(pc.replace_substring(values, ".", ""), ",", ".")
    return _floats(pc.replace_substring_regex(values, r"[^-+.\w]", ""))


def _vectors(table: Table, column: int, values: Column, place: str) -> np.ndarray:
    """A whole vector in one field, as Geom-GCN and pandas write it."""
    values = pc.ascii_trim(pc.replace_substring(values, ",", " "), "[](){} \n")
    lists, present = pc.ascii_split_whitespace(values), np.asarray(values.is_valid())
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    length = lengths[present][0]
    table.refuse(present & (lengths != length), f"a list of {length} numbers {place}", column)
    parsed = np.full((len(values), length), np.nan)
    parsed[present] = _floats(pc.list_flatten(lists)).reshape(-1, length)
    return parsed
