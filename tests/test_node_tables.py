import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from text_files import STORED, named_edges, write

from bifurdgl.datasets import DatasetError, MissingColumnError, load


def read(folder, table, edges="from,to\nann,bob\n", **options):
    return load(write(folder, edges), nodes=write(folder, table, "nodes.csv"), **STORED, **options)


def with_column(folder, title, values, separator=","):
    text = io.StringIO()
    rows = [("id", title, "other"), *((i, value, "x") for i, value in enumerate(values))]
    csv.writer(text, delimiter=separator).writerows(rows)
    return read(folder, text.getvalue(), "0 1")


def features_of(dataset):
    return sparse.csr_matrix(dataset.features).toarray().tolist()


def labels_of(dataset):
    return [None if i < 0 else str(dataset.class_names[i]) for i in dataset.labels]


def test_node_table(tmp_path):
    table = "People\nID;age;city;Label;split\ncy;3;Rome\nann;1;Oslo;b;train\nbob;2;Bern;a;Test\n"
    dataset = read(tmp_path, table)
    assert named_edges(dataset) == {("ann", "bob"): 1}
    assert dataset.node_names.tolist() == ["cy", "ann", "bob"]
    assert (features_of(dataset), labels_of(dataset)) == ([[3], [1], [2]], [None, "b", "a"])
    assert [part.tolist() for part in dataset.splits["file"][0]] == [[1], [], [2]]
    assert "ignored columns 'city'" in dataset.statement


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (",user,age,label\n0,ann,31,y\n1,bob,27,n", {}),
        (",age,label\nann,31,y\nbob,27,n", {}),
        ("Unnamed: 0,id,age,label\n0,ann,31,y\n1,bob,27,n", {}),
        ("index,id,age,label\n0,ann,31,y\n1,bob,27,n", {}),
        ('"","X","id","age","label"\n"1",1,"ann",31,"y"\n"2",2,"bob",27,"n"', {}),
        ("id,age,label\n-,years,-\nann,31,y\nbob,27,n", {}),
        ("id,age,label\nann,31,y\nbob,27,n\nTotal,58,\nMean,29,\nSource: a census", {}),
        ('"age" "label"\n"ann" 31 "y"\n"bob" 27 "n"', {}),
        ("age label\nann 31 y\nbob 27 n", {}),
        ('"user" "age" "label"\n"1" "ann" 31 "y"\n"2" "bob" 27 "n"', {}),
        (" id | age | label \n----+-----+----\n ann | 31 | y\n bob | 27 | n\n(2 rows)\n", {}),
        ("age:int,name,personId:ID(P),:LABEL\n31,Ann,ann,y\n27,Bob,bob,n", {}),
        ("row,user,age,label\n1,ann,31,y\n2,bob,27,n", {}),
        ("# id,age,label\nann,31,y\nbob,27,n", {}),
        ("ann\t31\ty\nbob\t27\tn", {}),
        ("ann,y,31\nbob,n,27", {"label_column": "2"}),
        ("0,1,2\nann,31,y\nbob,27,n", {"label_column": "2"}),
        ("age,user,label\n31,ann,y\n27,bob,n", {"id_column": "user"}),
        ("user,age,team\nann,31,y\nbob,27,n", {"label_column": "team"}),
        ("Id,Label,timeset,age,kind\nann,Ann,,31,y\nbob,Bob,,27,n", {"label_column": "kind"}),
        ("id,zip,age,label\nann,1,31,y\nbob,2,27,n", {"features": ["age"]}),
    ],
)
def test_layouts(tmp_path, table, options):
    dataset = read(tmp_path, table, **options)
    assert dataset.node_names.tolist() == ["ann", "bob"]
    assert (features_of(dataset), labels_of(dataset)) == ([[31], [27]], ["y", "n"])


def test_features_and_labels_are_each_optional(tmp_path):
    labelled = read(tmp_path, "1 7\n2 9\n", "1 2")
    assert (labelled.features, labels_of(labelled)) == (None, ["7", "9"])
    unlabelled = read(tmp_path, "id,age\nann,1\nbob,2")
    assert (features_of(unlabelled), unlabelled.labels) == ([[1], [2]], None)


def test_a_row_of_totals_is_skipped_and_reported_unless_it_has_an_edge(tmp_path):
    table = "id,age\nann,1\nbob,2\nTotal,3"
    assert "skipped the rows ['Total']" in read(tmp_path, table).statement
    assert features_of(read(tmp_path, table, "from,to\nann,Total")) == [[1], [2], [3]]


@pytest.mark.parametrize(
    "table",
    [
        "id,test_mask,x,train_mask,val_mask\nann,False,1,True,False\nbob,0,2,0,1\ncy,t,3,f,",
        "id,x,split\nann,1,train\nbob,2,dev\ncy,3,test",
    ],
)
def test_splits_are_no_features(tmp_path, table):
    dataset = read(tmp_path, table)
    assert dataset.feature_names == ("x",)
    assert [part.tolist() for part in dataset.splits["file"][0]] == [[0], [1], [2]]


def test_pandas_default_titles_are_no_node(tmp_path):
    dataset = read(tmp_path, "0,1\n1,4\n2,5", "1 2")
    assert (dataset.node_names.tolist(), features_of(dataset)) == ([1, 2], [[4], [5]])
    assert "for pandas' titles" in dataset.statement
    assert labels_of(read(tmp_path, "0,1\n1,4\n2,5", "1 2\n2 0")) == ["1", "4", "5"]


@pytest.mark.parametrize("length", [30, 900])
def test_arrays_that_numpy_wraps_over_several_lines(tmp_path, length):
    vectors = np.arange(12 * length).reshape(12, length) + 1000.5
    dataset = with_column(tmp_path, "x", [str(vector) for vector in vectors])
    assert features_of(dataset) == vectors.tolist()


FIELD = st.sampled_from(
    [
        *'012-#%,;\t |"',
        "",
        "NA",
        "1.5",
        "1,5",
        "[1]",
        "{}",
        "id",
        "label",
        "from",
        "to",
        "inf",
        "\n",
    ]
)
TEXT = st.lists(st.lists(FIELD, max_size=4), max_size=6)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(rows=TEXT, separator=st.sampled_from(",; "), as_nodes=st.booleans())
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, rows, separator, as_nodes):
    folder, text = tmp_path_factory.getbasetemp(), "\n".join(map(separator.join, rows))
    try:
        dataset = read(folder, text, "1 1") if as_nodes else load(write(folder, text))
    except DatasetError as error:
        assert ("nodes.csv" if as_nodes else "edges.txt") in str(error)
    else:
        assert len(set(dataset.node_names)) == dataset.num_nodes


def test_geom_gcns_files(tmp_path):
    table = "node_id\tfeature\tlabel\n1\t4,5,6\t3\n0\t1,2,3\t0\n"
    dataset = read(tmp_path, table, "node_id\tnode_id\n0\t1\n")
    assert features_of(dataset) == [[4, 5, 6], [1, 2, 3]]
    assert dataset.adjacency.toarray().tolist() == [[0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["True", "", "FALSE"], [1, 0.5, 0]),
        ([".5", "NA", "+1.5"], [0.5, 1, 1.5]),
        (["1,200,000", "950", "−3"], [1_200_000, 950, -3]),
        (["1,200,000", "2,500,000"], [1_200_000, 2_500_000]),
        (["1 200,5", "0,25"], [1200.5, 0.25]),
        (["[1, 2]", "", "[3. 4.]"], [1, 2, 2, 3, 3, 4]),
        (["{1,2}", "{3,4}"], [1, 2, 3, 4]),
        (["$1,200.50", "-$3.00"], [1200.5, -3]),
        (["1.200,50 €", "3,00 €"], [1200.5, 3]),
        (["50%", "", "150%"], [0.5, 1, 1.5]),
        (["1,0", "0,1"], [1, 0, 0, 1]),
    ],
)
def test_numbers(tmp_path, values, expected):
    dataset = with_column(tmp_path, "x", values)
    assert np.ravel(features_of(dataset)).tolist() == expected
    assert ("missing features" in dataset.statement) == bool({"", "NA"} & set(values))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    cents=st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=6),
    marks=st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), (" ", ","), ("'", ".")]),
    separator=st.sampled_from(",;\t"),
)
def test_numbers_in_any_national_form(tmp_path_factory, cents, marks, separator):
    form = str.maketrans(dict(zip(",.", marks, strict=True)))
    values = [f"{value / 100:,.2f}".translate(form) for value in cents]
    dataset = with_column(tmp_path_factory.getbasetemp(), "x", values, separator)
    assert np.ravel(features_of(dataset)).tolist() == pytest.approx(np.divide(cents, 100))


def test_a_point_divides_thousands_beside_decimal_commas(tmp_path):
    dataset = read(tmp_path, "id;a;b\nann;1.200;0,5\nbob;950;1,250")
    assert features_of(dataset) == [[1200, 0.5], [950, 1.25]]


@pytest.mark.parametrize(
    "values",
    [
        ["5th Ave", "Elm St"],
        ["2024-01-31", "2024-02-01"],
        ["1.2.2024", "3.4.2024"],
        ["", ""],
        ["1984", "Emma", "Dune"],
    ],
)
def test_text_and_empty_columns_are_ignored_and_reported(tmp_path, values):
    dataset = with_column(tmp_path, "x", values)
    assert dataset.features is None
    assert "ignored columns 'x'" in dataset.statement


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["01", "1", "1e3", "1000"], ["01", "1", "1e3", "1000"]),
        (["0", "1", "-1", "NA"], ["0", "1", None, None]),
        (["0.0", "1.0", "-1.0", ""], ["0", "1", None, None]),
        (["a", "-1", "None", "1.5"], ["a", None, "None", "1.5"]),
        (["0", "1", "None", "?"], ["0", "1", None, None]),
        (["a", "b", "\\N"], ["a", "b", None]),
        (["Paris, Texas", "Paris"], ["Paris, Texas", "Paris"]),
        (["", *"01" * 2000, "NA"], [None, *"01" * 2000, None]),
    ],
)
def test_labels_stay_as_typed(tmp_path, values, expected):
    dataset = with_column(tmp_path, "label", values)
    assert labels_of(dataset) == expected
    assert len(dataset.class_names) == len(set(expected) - {None})


def test_numbered_classes_are_in_numerical_order(tmp_path):
    assert with_column(tmp_path, "label", ["10", "9"]).class_names.tolist() == [9, 10]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,0,1", "0,0,1", ""], [[1, 0, 1], [0, 0, 1], [np.nan] * 3]),
        (["0.5", "-1", "NA"], [[0.5], [-1], [np.nan]]),
        (["0.5", "?", "1.5"], [[0.5], [np.nan], [1.5]]),
        (["12.5%", "50%"], [[0.125], [0.5]]),
        (["['art', 'news']", "['news']", "[]"], [[1, 1], [0, 1], [0, 0]]),
        (["1,2,3", "1", "2", "3"], [[1, 1, 1], [1, 0, 0], [0, 1, 0], [0, 0, 1]]),
        (["art|news", "news", "art", ""], [[1, 1], [0, 1], [1, 0], [np.nan] * 2]),
    ],
)
def test_real_or_several_labels_are_targets(tmp_path, values, expected):
    dataset = with_column(tmp_path, "label", values)
    assert dataset.labels is None
    np.testing.assert_array_equal(dataset.targets, expected)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("id,x,label\n1,0,a\n", {}, "none for 1, such as '2'"),
        ("age,user,label\n7,1,a\n8,2,a\n", {}, "--id-column names another column, such as 'user'"),
        (",user,label\n0,2,a\n1,1,a\n2,0,b\n", {}, "--id-column says which"),
        ("id,x,label\n1,0,a\n2,0,a\n1,0,b\n", {}, "row 4: .*each node once"),
        ("id,x,label\n1,0,a\n2,1,a\n3,l0,b\n", {}, "got 'l0'.*column 'x'; --features"),
        ("id,x,label\n1,inf,a\n2,1,a\n", {}, "got 'inf', expected a finite"),
        ('id,x\n1,"1,200"\n2,"3,400"\n', {}, "got '1,200'"),
        ('id,x\n1,"1,2,3"\n2,"1,2,3,4"\n', {}, "row 3: .*a list of 3"),
        ("id,x,label\n1,0,red\n2,0,Red\n", {}, "'red' and 'Red'"),
        ("id,x,label\n1,0,1\n2,0,1.0\n", {}, "'1' and '1.0'"),
        ("id,label,label\n1,a,b\n2,a,b\n", {}, "--label-column.*2 titled 'label'"),
        ("id a b label\n1 5 6 0\n2  7 1\n", {}, "row 3: .*write NA"),
        ("row,user,label\n1,2,a\n2,1,b\n", {}, "--id-column says which"),
        ("id,label\n1,0.5\n2,#DIV/0!\n3,1.5", {}, "row 3: got '#DIV/0!', expected a number"),
        ('id,label\n1,"1,2"\n2,1\n3,2', {}, "both lists and fractions"),
        ("id,train_mask,val_mask,test_mask\n1,1,0,0\n2,0,2,0", {}, "got '2', expected True or"),
        ("id,split\n1,train\n2,later\n", {}, "got 'later', expected train"),
        ("id,a,b,c,d,e,f,g,h\n1,,,,,,,,3\n2,,,,,,,,4", {"label_column": "z"}, "'g', 'h'"),
        ("id,x,label\n1,0,1\n2,0,0\n", {"label_column": "x", "features": ["x"]}, "two jobs"),
    ],
)
def test_bad_node_tables_are_blamed(tmp_path, table, options, message):
    with pytest.raises(DatasetError, match=rf"nodes\.csv: .*{message}"):
        read(tmp_path, table, "1 2\n", **options)


def test_only_a_missing_column_of_features_has_its_own_error(tmp_path):
    edges = write(tmp_path, "a b\n")
    nodes = write(tmp_path, "id,age,town\na,1,x\nb,2,y\n", "nodes.csv")
    with pytest.raises(MissingColumnError, match=r"nodes\.csv: --features: .* got 'height'"):
        load(edges, nodes=nodes, features=["age", "height"])
    for options in ({"features": ["town"]}, {"label_column": "height"}):
        with pytest.raises(DatasetError) as raised:
            load(edges, nodes=nodes, **options)
        assert raised.type is DatasetError


def test_a_node_that_only_looks_the_same_in_both_files_is_spelled_out(tmp_path):
    with pytest.raises(DatasetError, match=r"'Jos\\xe9' in the graph and 'Jose\\u0301' in column"):
        read(tmp_path, "id,age\nann,1\nJose\u0301,2", "from,to\nann,Jos\xe9")
