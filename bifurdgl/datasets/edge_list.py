"""Edge lists: a source, a target and perhaps a weight in each row, with any node names."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import columns
from .dataset import Contents, DatasetError
from .header import counts_rows, find_column, listed, plain, read_below_header, recurs, titled
from .table import Column, Row, Table, is_number

_NOUN = "(node|n(?=id)|user|vertex)?(id|name)?"
_FROM, _TO = "(source|src|from)", "(target|dst|to|dest(ination)?)"
_SOURCE = ("source", "src", "from", _FROM + "id", _FROM + _NOUN, "node1", "startid")
_TARGET = ("target", "dst", "to", "(target|dst|to)id", _TO + _NOUN, "node2", "endid")
# Two titles that differ only in a word for the direction, such as from_account and to_account.
_FORWARDS = rf"(\D*)({_FROM}|origin|sender|follower)(\D*) \1({_TO}|receiver|recipient|followee)\4"
_WEIGHT = ("weights?", "(edge|r)weights?", "w", "value")
_END_OPTIONS = "--source-column and --target-column"
_OTHER_COLUMNS = f"--header, {_END_OPTIONS} choose other columns"
_WEIGHT_OPTIONS = "--weight-column names the weights, and --no-weights reads the edges alone"


def read(
    file: IO[str],
    header: bool | None,
    use_weights: bool,
    source_column: str | None,
    target_column: str | None,
    weight_column: str | None,
) -> Contents:
    given = {c for c in (source_column, target_column, weight_column) if c and not c.isdecimal()}

    def is_known(row: Row) -> bool:
        is_usual = bool(titled(row, _SOURCE) and titled(row, _TARGET))
        is_usual |= _are_opposites(row[:2])
        return is_usual or (len(row) > 1 and not given.isdisjoint(row))

    def has_words_above_numbers(row: Row) -> bool:
        above = row[: max(table.numeric, default=-1) + 1]
        is_row = any(map(is_number, above)) or set(above[2:]) & set(columns.MISSING)
        is_data_frame = not row[0] and table.sample[-1][0] and len(row) > 2 and counts_rows(row[1:])
        return bool(is_data_frame or (above and not is_row and not recurs(table, row)))

    table = Table(file, is_known, [])
    read_below_header(table, is_known, has_words_above_numbers, header)
    is_unguided = header is None and source_column is None and not is_known(table.titles)
    if is_unguided and _is_matrix(table):
        raise DatasetError(
            f"expected one edge in each row, got {table.width:,} columns and no more rows, as in a "
            f"square matrix or an edge_index; if the rows are edges, pass {_END_OPTIONS}"
        )
    weight = find_column(table, "--weight-column", weight_column, _WEIGHT)
    source, target = _choose_ends(table, source_column, target_column, weight)
    if table.width > 2 and weight is None:
        weight = _unnamed_weight(table, {source, target}, use_weights)
    weight = weight if use_weights else None
    table.notes.append(f"edges run from column {table.name(source)} to {table.name(target)}")
    if ignored := sorted(set(range(table.width)) - {source, target, weight}):
        table.notes.append(f"ignored columns {listed(table, ignored)}")

    _check_ends(table, source, target)
    edges, names = _number_nodes(_names_of_ends(table, source, target))
    if names.type != pa.int64():
        _check_text_names(table, names, edges)
    weights = None if weight is None else _weights(table, weight)
    if header is None and not table.titles:
        _judge_first_row(table, names, edges, weights is not None)
    del table.columns
    pa.default_memory_pool().release_unused()  # Building the graph needs that memory next.
    contents = Contents(len(names), edges[0], edges[1], weights)
    contents.node_names, contents.notes = np.array(names), table.notes
    return contents


def _run_forwards(titles: Row) -> bool:
    return re.fullmatch(_FORWARDS, " ".join(plain(title[:80]) for title in titles)) is not None


def _are_opposites(titles: Row) -> bool:
    return _run_forwards(titles) or _run_forwards(titles[::-1])


def _is_matrix(table: Table) -> bool:
    """A wide table with few rows, or a small square of zeros and ones."""
    if table.width >= max(5, len(table.columns[0])):
        return True
    is_square = table.width == len(table.sample) > 2 and len(table.columns[0]) <= table.width
    return is_square and all(columns.all_match(c[1:], r"[01](\.0*)?") for c in table.columns[1:])


def _check_ends(table: Table, source: int, target: int) -> None:
    sources, targets = table.columns[source], table.columns[target]
    for ends in (sources, targets):
        table.refuse(pc.equal(ends, ""), f"a source and a target; {_OTHER_COLUMNS}")
    if table.titles:
        repeats = pc.equal(sources, table.titles[source]), pc.equal(targets, table.titles[target])
        table.refuse(pc.and_(*repeats), "an edge, not the header again")
    if columns.all_match(sources, r"[(\[][^)\]]*"):
        table.refuse([True], "two names, not pieces of a tuple; drop its brackets, or quote it")
    if columns.all_match(targets, r"\[.*\]") and not columns.all_match(sources, r"\[.*\]"):
        table.refuse([True], "one target in each row, not an adjacency list")
    names = {*sources[:1000].to_pylist(), *(first_targets := targets[:1000].to_pylist())}
    for name in first_targets:
        if len(parts := columns.split_list(name)) > 1 and names.issuperset(parts):
            table.notes.append(f"took {name!r} for one node, not for a list of targets")
            break


def _choose_ends(
    table: Table, source_column: str | None, target_column: str | None, weight: int | None
) -> tuple[int, int]:
    source = find_column(table, "--source-column", source_column, _SOURCE)
    target = find_column(table, "--target-column", target_column, _TARGET)
    if source is None or target is None:
        others = [i for i in range(table.width) if i not in (source, target, weight)]
        wanted = [source, target].count(None)
        if table.titles and len(others) > wanted:
            # A column without a title numbers the rows, and one with fractions names no nodes.
            others = [i for i in others if table.titles[i] and not _has_fractions(table, i)]
            others = titled(table.titles, ["u"]) + titled(table.titles, ["v"]) or others
            if len(others) > wanted == 2 and (
                _are_opposites([table.titles[i] for i in others[:2]])
                or _only_first_two_share_names(table, others)
            ):
                others = others[:2]
        elif wanted == 2 and _starts_with_row_numbers(table):
            others = []
        else:
            others = others[:wanted]
        if len(others) == wanted:
            if table.titles and _run_forwards([table.titles[i] for i in reversed(others)]):
                others.reverse()
            source = others.pop(0) if source is None else source
            target = others.pop(0) if target is None else target
    if source is None or target is None or len({source, target, weight}) < 3:
        raise DatasetError(
            f"expected one column of sources and another of targets, got columns "
            f"{listed(table, range(table.width))}; {_END_OPTIONS} say which they are"
        )
    return source, target


def _has_fractions(table: Table, column: int) -> bool:
    return bool(columns.matches(table.columns[column][:1000], r"-?\d*[.,]\d*[1-9]\d*").any())


def _only_first_two_share_names(table: Table, candidates: list[int]) -> bool:
    first, second, *rest = (table.columns[i][:1000].to_pylist() for i in candidates)
    is_rest_apart = {*first, *second}.isdisjoint(field for column in rest for field in column)
    return is_rest_apart and not counts_rows(first) and not set(first).isdisjoint(second)


def _starts_with_row_numbers(table: Table) -> bool:
    """Whether `0,10,20` could as well be row 0 with the edge 10→20. A path's rows could not."""
    if table.width < 3 or len(table.columns[0]) < 5 or _has_fractions(table, 2):
        return False
    first, second = (column[:1000].to_pylist() for column in table.columns[:2])
    return counts_rows(first) and first[1:] != second[:-1] and len(set(second)) > 1


def _unnamed_weight(table: Table, ends: set[int], use_weights: bool) -> int | None:
    """The column of networkx's attributes, or else the third column of a table with no header."""
    if table.titles or ends != {0, 1}:
        return None
    # Unix times from 1990 on, in seconds or milliseconds.
    time = r"([6-9]\d{8}|[12]\d{9})(\d{3})?(\.\d+)?"
    if use_weights and columns.all_match(table.columns[2], time):
        table.refuse([True], f"a weight in column 3, not a time; {_WEIGHT_OPTIONS}")
    return 2


def _names_of_ends(table: Table, source: int, target: int) -> list[Column]:
    ends = [columns.node_names(table, column) for column in (source, target)]
    # Neo4j numbers the nodes of :START_ID(User) and of :END_ID(Movie) apart.
    kinds = set(re.findall(r":(?:START|END)_ID\((.+?)\)", " ".join(table.titles)))
    if len(kinds) > 1 or any(re.match(r"%\s*bip\b", comment) for comment in table.comments):
        table.notes.append("named the two sides of a bipartite graph 'left 1', 'right 1' and so on")
        sides = zip(("left ", "right "), ends, strict=True)
        return [pc.utf8_replace_slice(end.cast(pa.string()), 0, 0, side) for side, end in sides]
    return ends if ends[0].type == ends[1].type else [end.cast(pa.string()) for end in ends]


def _weights(table: Table, column: int) -> np.ndarray | None:
    if columns.all_match(table.columns[column], r"\{.*\}"):
        found = pc.extract_regex(table.columns[column], r"'weight': (?:np\.\w+\()?(?P<w>[^,)}]+)")
        table.columns[column] = pc.struct_field(found, "w").fill_null("")
    remedy = f"{_WEIGHT_OPTIONS}; {_OTHER_COLUMNS}"
    remedy += "; a name that holds a space needs quotes" * (table.separator == " ")
    if (weights := columns.numbers(table, column, remedy, strict=True)) is None:
        table.notes.append(f"column {table.name(column)} holds no weights")
        return None
    bad = (weights < 0).any(axis=1) | (weights.shape[1] > 1)
    table.refuse(bad, f"one weight, and no negative value; {_WEIGHT_OPTIONS}", column)
    table.notes.append(f"weights from column {table.name(column)}")
    table.report("filled in {:,} missing weights with 1", np.isnan(weights).sum())
    return np.nan_to_num(weights[:, 0], nan=1)


def _number_nodes(ends: list[Column]) -> tuple[np.ndarray, Column]:
    """The edges as (2, rows), and the names, sorted so that the order of rows does not matter."""
    # Hashing waits on memory, and takes most of the time for a large file.
    with ThreadPoolExecutor(2) as pool:
        halves = pool.map(lambda end: end.dictionary_encode().combine_chunks(), ends)
    encoded = pa.chunked_array(list(halves)).unify_dictionaries()
    names = encoded.chunks[0].dictionary
    order = np.asarray(pc.sort_indices(names))
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    return np.stack([rank[np.asarray(half.indices)] for half in encoded.chunks]), names.take(order)


def _check_text_names(table: Table, names: Column, edges: np.ndarray) -> None:
    """Reports names that may be slips. Among numbers, NA can only be a gap."""
    alike = len(names) - len(columns.folded(names).unique())
    table.report("kept apart {:,} names that differ from another only in case or form", alike)
    is_odd = np.asarray(pc.is_in(names, pa.array(columns.MISSING)))
    if (is_digits := np.asarray(pc.ascii_is_decimal(names))).mean() > 0.5:
        is_gap = np.asarray(pc.is_in(names, pa.array(columns.NO_NUMBER)))
        table.refuse(is_gap[edges].any(axis=0), "a source and a target, not a missing value")
        is_odd = ~is_digits
    if odd := names.filter(is_odd):
        table.notes.append(f"kept {len(odd):,} unusual names as nodes, such as {odd[0].as_py()!r}")


def _judge_first_row(table: Table, names: Column, edges: np.ndarray, is_weighted: bool) -> None:
    """With no header found, a first row that is unlike all the others may still be no edge."""
    first, count = [column[0].as_py() for column in table.columns], edges.shape[1]
    sizes = [str(len(names)), str(len(names) - 1)]
    if count >= 10 and first[0] in sizes and first[-1] == str(count - 1):
        table.refuse([True], "an edge, not the graph's size; put % before it, or pass --no-header")
    is_used_once = (np.bincount(edges.ravel()) == 1)[edges]
    is_apart = is_used_once.all(axis=0)
    is_default_header = first[0] == "0" and counts_rows(first)  # As pandas writes it.
    if is_default_header and table.separator != " " and count > 1:
        # Node 0 of a path or a tree is often a leaf, but that of a denser graph seldom is.
        is_unclear = is_apart[0] or (is_used_once[0, 0] and count > len(names))
        is_unclear |= is_weighted and columns.all_match(table.columns[2][1:], r".*\..*")
    elif is_unclear := is_apart[0] and names.type != pa.int64():
        is_unclear = count >= 10 and is_apart.sum() <= 1 + count // 100
        # Such as gene1 and gene2, if no other name starts with "gene".
        if stem := re.fullmatch(r"(.+)(1\n\1[2]|A\n\1B|_a\n\1_b)", "\n".join(first[:2])):
            is_unclear |= pc.sum(pc.starts_with(names, stem[1])).as_py() == 2 < len(names)
    table.refuse([is_unclear], "--header or --no-header to say whether these are titles or an edge")
    note = f"took the first row, {[str(names[end]) for end in edges[:, 0]]}, for an edge"
    if is_default_header:
        note += " (pass --header if these are pandas' default titles)"
    table.notes.append(note)
