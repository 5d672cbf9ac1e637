"""Node tables: a name, and perhaps features, a label and a split, for each node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import checks, columns
from .dataset import Contents, DatasetError, Split
from .header import counts_rows, find_column, listed, read_below_header, titled
from .table import Column, Row, Table, is_number

_NAME = ("id", "nodeid", "node", "name")
_LABEL = ("label", "labels", "class", "category", "target", "y")
# What people put below a table or its header: totals, units and remarks.
_NO_NODE = r"(?i)(grand )?totals?:?|sum|mean|average|all|[[:punct:]]+|(source|notes?): .*"
_ROW_NUMBERS = ("index", "level_0", "X", "row", "rowid")  # From pandas, R and databases.
_SPLIT_WORDS = ("train(ing)?", "val(id(ation)?)?|dev", "test(ing)?")
_YES, _NO = r"1(\.0)?|(?i:t|true)", r"0(\.0)?|(?i:f|false)|"


def join(
    graph: Contents,
    file: IO[str],
    id_column: str | None,
    label_column: str | None,
    features: Sequence[str] | None,
    labels: bool,
    regression: bool,
) -> Contents:
    """The graph on the table's nodes, in the table's order, with its features and labels."""
    stored = np.arange(graph.num_nodes) if graph.node_names is None else graph.node_names
    nodes = pa.array(stored if stored.dtype.kind in "iOU" else stored.astype(str))
    nodes = nodes.cast(pa.string())
    given = {c for c in (id_column, label_column, *(features or ())) if c and not c.isdecimal()}
    table = _read(file, nodes, given, graph.notes)
    chosen = [find_column(table, "--features", title) for title in features or ()]
    label = find_column(table, "--label-column", label_column, _LABEL)
    if label_column is None and not table.titles and (labels or features is None):
        label = table.width - 1
    if label_column is None and label in chosen:
        label = None
    splits = _split_columns(table)
    name, names, position = _match_nodes(table, nodes, id_column, (label, *splits))
    if label in (name, *chosen) and label is not None:
        raise DatasetError(
            f"expected a column for the labels alone, got column {table.name(label)} for two jobs; "
            "--id-column, --label-column and --features choose the columns"
        )
    table.notes.append(f"nodes from column {table.name(name)}")
    if extra := len(names) - graph.num_nodes:
        example = names[int(np.bincount(position, minlength=len(names)).argmin())].as_py()
        table.notes.append(f"{extra:,} nodes of the table have no edge, such as {example!r}")
    contents = Contents(len(names), position[graph.sources], position[graph.targets], graph.weights)
    contents.node_names, contents.notes = np.array(columns.typed(names)), table.notes
    if label is not None and labels:
        table.notes.append(f"labels from column {table.name(label)}")
        _set_labels(contents, table, label, regression)
    if splits and labels:
        contents.masks["file"] = _masks(table, splits)
    others = [i for i in range(table.width) if i not in (name, label, *splits)]
    if blocks := _features(table, others, None if features is None else chosen):
        contents.features = np.hstack(list(blocks.values()))
        contents.feature_names = _feature_names(table, blocks)
    checks.check_contents(contents)
    return _fill_from_graph(contents, graph, position)


def _read(file: IO[str], nodes: Column, given: set[str], notes: list[str]) -> Table:
    def is_node(field: str) -> bool:
        return bool(pc.index(nodes, field).as_py() >= 0)

    def is_known(row: Row) -> bool:
        if sum(map(bool, row)) < 2 or is_number(row[0]) or is_node(row[0]):
            return False
        return bool(titled(row, _NAME + _LABEL)) or not given.isdisjoint(row)

    def is_header(row: Row) -> bool:
        below = table.sample[table.sample.index(row) + 1 :]
        if row == list(map(str, range(len(row)))):
            return len(row) > 2 or "0" in (other[0] for other in below) or not is_node("0")
        last_recurs = any(other[-1] == row[-1] for other in below)
        return not row[0] or not (is_number(row[0]) or is_node(row[0]) or last_recurs)

    table = Table(file, is_known, notes)
    read_below_header(table, is_known, is_header, named_rows=True)
    if table.titles[:1] == ["0"]:
        notes.append(f"took the node table's first row, {table.titles[:3]}, for pandas' titles")
    if table.separator == " " and table.titles:
        is_short = pc.equal(table.columns[-1], "")
        table.refuse(is_short, "every field, since spaces cannot show which is missing; write NA")
    return table


def _match_nodes(
    table: Table, nodes: Column, id_column: str | None, taken: tuple[int | None, ...]
) -> tuple[int, Column, np.ndarray]:
    """The column of names, those names, and the table's row for each node of the graph."""

    def holds_every_node(column: int) -> bool:
        return bool(pc.all(pc.is_in(nodes, table.columns[column])).as_py())

    name = find_column(table, "--id-column", id_column, _NAME)
    if name is None:
        name, *others = [i for i in range(table.width) if i not in taken] or [0]
        # The first column may hold either the names or a data frame's row numbers.
        could_count = table.titles and table.titles[name] in ("", *_ROW_NUMBERS)
        if could_count and others and holds_every_node(others[0]):
            if holds_every_node(name) and table.columns[name] != table.columns[others[0]]:
                raise DatasetError(
                    f"expected one column of node names, got {listed(table, [name, others[0]])}; "
                    "--id-column says which it is"
                )
            name = others[0]
    _drop_summary_rows(table, name, nodes)
    table.refuse(pc.equal(table.columns[name], ""), "a node name")
    names = columns.node_names(table, name).cast(pa.string())
    position = np.asarray(pc.index_in(nodes, names).fill_null(-1))
    if missing := int((position < 0).sum()):
        fitting = [i for i in range(table.width) if holds_every_node(i)]
        node = nodes.take([position.argmin()])
        if alike := names.filter(pc.is_in(columns.folded(names), columns.folded(node))):
            raise DatasetError(
                f"expected one spelling of each node, got {node[0].as_py()!a} in the graph "
                f"and {alike[0].as_py()!a} in column {table.name(name)}"
            )
        raise DatasetError(
            f"expected every node of the graph in column {table.name(name)}, got none for "
            f"{missing:,}, such as {node[0].as_py()!r}; the column starts "
            f"with {names[:2].to_pylist()}, and --id-column names another column"
            + (f", such as {table.name(fitting[0])}" if fitting else "")
        )
    is_repeat = np.asarray(pc.index_in(names, names)) != np.arange(len(names))
    table.refuse(is_repeat, f"each node once in column {table.name(name)}")
    return name, names, position


def _drop_summary_rows(table: Table, column: int, nodes: Column) -> None:
    """Drops a row such as Total if it is the first or one of the last three, and has no edge."""
    names = table.columns[column]
    is_summary = columns.matches(names, _NO_NODE) & ~np.asarray(pc.is_in(names, nodes))
    is_summary[1:-3] = False
    if dropped := names.filter(is_summary).to_pylist():
        table.notes.append(f"skipped the rows {dropped}, which name no node of the graph")
        table.keep(~is_summary)


def _split_columns(table: Table) -> list[int]:
    """One column that names each node's part, or else a mask for each of the three parts."""
    if (split := find_column(table, "split", None, ["split"])) is not None:
        return [split]
    masks = [i for part in Split._fields for i in titled(table.titles, [f"{part}mask"])[:1]]
    return masks if len(masks) == 3 else []


def _masks(table: Table, splits: list[int]) -> list[np.ndarray]:
    if len(splits) == 3:
        for column in splits:
            is_flag = columns.matches(table.columns[column], f"{_YES}|{_NO}")
            table.refuse(~is_flag, "True or False in a mask", column)
        return [columns.matches(table.columns[column], _YES) for column in splits]
    words = columns.without(table.columns[splits[0]], columns.MISSING)
    masks = [columns.matches(words, f"(?i){spellings}") for spellings in _SPLIT_WORDS]
    unknown = ~np.any(masks, axis=0) & np.asarray(words.is_valid())
    table.refuse(unknown, "train, val, test or nothing as the split", splits[0])
    return masks


def _set_labels(contents: Contents, table: Table, column: int, regression: bool) -> None:
    values = columns.without(table.columns[column], [*columns.MISSING, "-1.0"])
    # Among words, None or ? may be a class.
    numbers = columns.without(values, columns.NO_NUMBER)
    if numbers.null_count < len(numbers) and columns.all_match(numbers, columns.SCALAR):
        values = numbers
    values = columns.without(columns.names(table, column, values).cast(pa.string()), ["-1"])
    distinct = values.unique().drop_null()
    if not regression and (lists := _lists_of_labels(table, distinct)):
        kinds = sorted({part for parts in lists for part in parts})
        table.notes.append(f"split lists of labels into {kinds[:20]}")
        rows = np.array([*(np.isin(kinds, parts) for parts in lists), [np.nan] * len(kinds)], "f")
        contents.labels = rows[np.asarray(pc.index_in(values, distinct).fill_null(-1))]
        contents.class_names = np.array(kinds)
        return
    if regression or columns.are_measures(distinct):
        contents.labels = columns.numbers(table, column, "--label-column names another", True)
        return
    spellings: dict[str, str] = {}
    for label, plain in zip(
        distinct.to_pylist(), columns.folded(distinct).to_pylist(), strict=True
    ):
        # Single letters may well be classes, as in handwriting.
        if (first := spellings.setdefault(plain, label)) != label and len(first + label) > 2:
            raise DatasetError(f"expected one spelling of each label, got {first!a} and {label!a}")
    distinct = distinct.take(pc.sort_indices(columns.typed(distinct)))
    contents.class_names = np.array(columns.typed(distinct))
    contents.labels = np.asarray(pc.index_in(values, distinct).fill_null(-1))


def _lists_of_labels(table: Table, distinct: Column) -> list[list[str]] | None:
    """Each value as a list, if Python printed lists of words, or a list's items occur alone."""
    if not columns.matches(distinct, r".*[,;|\[].*").any():
        return None
    lists = [columns.split_list(label) for label in distinct.to_pylist()]
    alone = {parts[0] for parts in lists if len(parts) == 1}
    recur = {", ".join(parts): alone.issuperset(parts) for parts in lists if len(parts) > 1}
    if not columns.all_match(distinct, columns.SCALAR):
        return lists if any(recur.values()) or columns.all_match(distinct, r"\[('.*')?\]") else None
    if recur and all(recur.values()) and table.separator != ";":
        raise DatasetError(
            f"expected labels that cannot be both lists and fractions, got {next(iter(recur))!r}; "
            "write lists as 1|2, or pass --regression"
        )
    return None


def _features(
    table: Table, others: list[int], chosen: list[int | None] | None
) -> dict[int, np.ndarray]:
    def is_usable(column: int) -> bool:
        title, values = table.titles[column], table.columns[column][:100]
        return title != "" and not (title in _ROW_NUMBERS and counts_rows(values.to_pylist()))

    usable = list(filter(is_usable, others)) if table.titles else others
    remedy, blocks = "--features lists the columns to use", {}
    for column in usable if chosen is None else chosen:
        assert column is not None
        block = columns.numbers(table, column, remedy, strict=chosen is not None)
        if block is not None:
            blocks[column] = block.astype(np.float32)
        elif chosen is not None:
            raise DatasetError(f"--features: expected numbers in {table.name(column)}, got none")
    if ignored := [column for column in others if column not in blocks]:
        reason = (
            "are text, empty, untitled or row numbers"
            if chosen is None
            else "--features leaves out"
        )
        table.notes.append(f"ignored columns {listed(table, ignored)}, which {reason}")
    return blocks


def _feature_names(table: Table, blocks: dict[int, np.ndarray]) -> tuple[str, ...]:
    """Each name finds its column again when it is given to --features."""
    counts, names = Counter(table.titles), []
    for column, block in blocks.items():
        title = table.titles[column] if table.titles else ""
        names += [title if title and counts[title] == 1 else str(column + 1)] * block.shape[1]
    return tuple(names)


def _fill_from_graph(contents: Contents, graph: Contents, position: np.ndarray) -> Contents:
    """The graph file supplies what the table does not, if the two have the same nodes."""
    rows = np.argsort(position)
    if contents.num_nodes != graph.num_nodes:
        if graph.features is not None or graph.labels is not None or graph.masks:
            contents.notes.append("ignored the graph file's own features, labels and splits")
        return contents
    if contents.features is None and graph.features is not None:
        contents.features = graph.features[rows]
    if contents.labels is None and graph.labels is not None:
        contents.labels, contents.class_names = graph.labels[rows], graph.class_names
    for kind, masks in graph.masks.items():
        contents.masks.setdefault(kind, [mask[rows] for mask in masks])
    return contents
