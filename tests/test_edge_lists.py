import bz2
import csv
import gzip
import io
import lzma
import tarfile
import zipfile

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_files import STORED, named_edges, write

from bifurdgl.datasets import DatasetError, load, table

PATH = {("1", "2"): 1, ("2", "3"): 1}
WEIGHTED = {("1", "2"): 0.5, ("2", "3"): 1200}
seeded = settings(derandomize=True, max_examples=150, deadline=None)


def edges_of(folder, text, **options):
    return named_edges(load(write(folder, text), **STORED, **options))


@seeded
@given(
    names=st.sampled_from(
        [
            ("3", "1", "2"),
            ("7", "-3", str(10**30)),
            ("007", "7", "07"),
            ("12e3", "12000", "1.50"),
            ("NA", "José", "a#b"),
            ("#py", "%d", "ann"),
        ]
    ),
    pairs=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, unique=True),
    separator=st.sampled_from([",", ", ", ";", "\t", " ", "   ", "|"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n# a comment\n"]),
    top=st.sampled_from(["none", "header", "title", "byte-order mark"]),
    weighted=st.booleans(),
)
def test_edge_list_forms(tmp_path_factory, names, pairs, separator, newline, top, weighted):
    edges = {(names[u], names[v]): 0.5 + u if weighted else 1 for u, v in pairs}
    rows = [(*ends, str(weight))[: 2 + weighted] for ends, weight in edges.items()]
    header = ("Source", "TARGET", "weight")[: 2 + weighted]
    rows = {"header": [header], "title": [("Exported",), header]}.get(top, []) + rows
    text = "\ufeff" * (top == "byte-order mark") + newline.join(map(separator.join, rows))
    assert edges_of(tmp_path_factory.getbasetemp(), text) == edges


NAME = st.text("ab1 ,;|#%\"'{}.", min_size=1, max_size=5).filter(lambda x: x == x.strip())


@seeded
@given(
    pairs=st.lists(st.tuples(NAME, NAME), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t| "),
    block=st.sampled_from([1, 2**22]),
)
def test_any_name_that_a_csv_writer_quotes_comes_back(tmp_path_factory, pairs, separator, block):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerows([("source", "target"), *pairs])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_BLOCK_CHARACTERS", block)
        assert edges_of(tmp_path_factory.getbasetemp(), text.getvalue()) == dict.fromkeys(pairs, 1)


@settings(seeded, max_examples=30)
@given(
    rows=st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from(["", ",", ",x", ',"a\nb"', ",x,,", ',,""'])),
        min_size=1,
        max_size=8,
    ),
    block=st.sampled_from([1, 20, 2**22]),
)
def test_rows_of_uneven_length_keep_their_places(tmp_path_factory, rows, block):
    folder, lines = tmp_path_factory.getbasetemp(), ["from,to,note", *["0,0,x"] * 4]
    lines += [f"{i + 1},{target}{tail}" for i, (target, tail) in enumerate(rows)]
    expected = [("0", "0"), *((str(i + 1), str(row[0])) for i, row in enumerate(rows))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_SAMPLE_LINES", 5)
        patch.setattr(table, "_BLOCK_CHARACTERS", block)
        assert edges_of(folder, "\n".join(lines)) == dict.fromkeys(expected, 1)
        for bad in ("7", "7,8,x,y", '7,"8"9'):
            with pytest.raises(DatasetError, match=f"row {len(lines) + 1}: "):
                edges_of(folder, "\n".join([*lines, bad, "0,0,x"]))


def test_a_long_file_is_read_in_blocks_that_keep_quoted_lines_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_CHARACTERS", 50)
    rows = [f'{i},{i + 1},"two\nlines"' if i > 900 else f"{i},{i + 1}," for i in range(1500)]
    text = "\n".join(["from,to,note", *rows])
    assert edges_of(tmp_path, text) == {(str(i), str(i + 1)): 1 for i in range(1500)}
    with pytest.raises(DatasetError, match="row 1,502: got '7', '', ''"):
        edges_of(tmp_path, text + "\n7")


@pytest.mark.parametrize(
    "text",
    [
        "u,v\n1,2\n2,3\n",
        "My graph\n\n1 2\n2 3",
        "Exported,May\nuser,friend\n1,2\n2,3",
        "year,to,from\n1999,2,1\n2001,3,2\n",
        "edge_id,u,v\n7,1,2\n8,2,3\n",
        ",a,b\n0,1,2\n1,2,3\n",
        ",0,1\n0,1,2\n1,2,3\n",
        "Unnamed: 0,a,b\n0,1,2\n1,2,3\n",
        '"from" "to"\n"1" 1 2\n"2" 2 3\n',
        '"V1" "V2"\n"4" 1 2\n"9" 2 3\n',
        "from\tto\n1\t1\t2\n2\t2\t3\n",
        '"","from","to"\n"1",1,2\n"2",2,3\n',
        "1.000e+00 2.000e+00\n2.000e+00 3.000e+00\n",
        "source,target\n1,2.0\n2,3.0\n",
        "1E+00\t2E+00\n2E+00\t3E+00\n",
        'from,to,note\n1,2,he said "hi\n2,3,bye\n',
        '"my\nnote",from,to\n"a b\nc d\ne f",1,2\n"a b\nc d\ne f",2,3\n',
        "  1   2  \n  2   3\n",
        '"1","2",\n,,\n"2","3",\n"2","3",\n',
        '"1" , "2"\n"2" , "3"\n',
        "1 2 # first\n#a comment\n2 3\n",
        "% sym unweighted\n% 2 3 3\n1 2 \n2\t3\n",
        "% asym positive\n1\t2 1 1234567890\n2\t3 1 1234567891\n",
        "# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\tSign\n1\t2\t-1\n2\t3\t1\n",
        "# target source\n2 1\n3 2\n",
        "#target,source\n2,1\n3,2\n",
        "1 2 {}\n2 3 {}\n",
        "#Nodes 3\n1 2\n2 3\n",
        "to_user,from_user\n2,1\n3,2\n",
        "user,friend,remark\n2,3,old\n1,2,new\n",
        "Source,Target,Type,Id,Label,timeset,Weight\n1,2,Directed,0,,,1.0\n2,3,Directed,1,,,1.0\n",
        "source,target,tags\n1,2,x;y\n2,3,y;z\n",
        " src | dst \n-----+-----\n   1 |   2\n   2 |   3\n(2 rows)\n\n",
        "+-----+-----+\n| src | dst |\n+-----+-----+\n| 1 | 2 |\n| 2 | 3 |\n+-----+-----+\n",
        "| source | target |\n|:---|---:|\n| 1 | 2 |\n| 2 | 3 |\n",
        "src  dst\n---  ---\n1    2\n2    3\n\n(2 rows affected)\n",
        ":END_ID(P),role,:START_ID(P),:TYPE\n2,x,1,KNOWS\n3,y,2,KNOWS\n",
        "To Account,From Account\n2,1\n3,2\n",
        "receiver,sender,copies\n2,1,2\n3,2,1\n",
        "sep=;\nsource;target;tags\n1;2;x,y\n2;3;y,z\n",
    ],
)
def test_headers_and_clutter(tmp_path, text):
    assert edges_of(tmp_path, text) == PATH


@pytest.mark.parametrize(
    "text",
    [
        "1;2;0,5\n2;3;1200\n",
        "~id,~from,~to,weight:Double\ne1,1,2,0.5\ne2,2,3,1200\n",
        "from,to,weight\n1,2,50%\n2,3,120000%\n",
        "1;2;0,5\n2;3;1.200,0\n",
        "1 2 0,5\n2 3 1200,0\n",
        'from,to,weight\n1,2,0.5\n2,3,"1,200"\n',
        '"from" "to" "weight"\n"1" 1 2 0.5\n"2" 2 3 1200\n',
        "1 2 {'weight': 0.5, 'by': \"o'neil\"}\n2 3 {'weight': np.float64(1200.0)}\n",
    ],
)
def test_weights(tmp_path, text):
    assert edges_of(tmp_path, text) == WEIGHTED


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("data", [True, ["weight"]])
def test_what_networkx_writes(tmp_path, delimiter, data):
    graph = nx.les_miserables_graph()
    nx.set_edge_attributes(graph, "a, b", "note")
    nx.write_edgelist(graph, tmp_path / "g.gz", delimiter=delimiter, data=data)
    expected = {(u, v): weight for u, v, weight in graph.edges(data="weight")}
    assert named_edges(load(tmp_path / "g.gz", **STORED)) == expected


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ('source,target\nann,#py\n"#py",bob\n#rust,ann', "ann>#py #py>bob #rust>ann"),
        ('source,target\nann,Room # 5\nbob,"Room # 6"\nc,d', "ann>Room_#_5 bob>Room_#_6 c>d"),
        ("Smith, J;Doe, K\nDoe, K;Ng, A", "Smith,_J>Doe,_K Doe,_K>Ng,_A"),
        ("Ann Lee,Bob Ray\nBob Ray,Cy Ng", "Ann_Lee>Bob_Ray Bob_Ray>Cy_Ng"),
        ("from,to\n1.0,1.00\n1.00,1.0\n", "1.0>1.00 1.00>1.0"),
        ("% bip unweighted\n1 1\n1 2", "left_1>right_1 left_1>right_2"),
        ("0,1\n1,2", "0>1 1>2"),
        (":START_ID(User),:END_ID(Film)\n1,1\n1,2", "left_1>right_1 left_1>right_2"),
        ("target_gene,source_gene\nb,a\nc,b", "a>b b>c"),
        ("src1,dst1\nsrc2,dst2", "src1>dst1 src2>dst2"),
        ("n1,n2\nn3,n4", "n1>n2 n3>n4"),
        ('from, to\n5", "q"\na, b\nb, c', '5">q a>b b>c'),
        ('"from","to"\n99999,1e+05\n100000,7', "99999>100000 100000>7"),
        ("from,to\n1,1\n2.0,0x10", "1>1 2.0>0x10"),
        ('from,to\n"""",""""', '">"'),
        ("the of\nof the\nfrom to\nto be", "the>of of>the from>to to>be"),
        ("ann,bob\nbob,1\n1,2\n2,3", "ann>bob bob>1 1>2 2>3"),
        ("a b\nb c 1\nc d 1", "a>b b>c c>d"),
    ],
)
def test_names_stay_as_typed(tmp_path, text, pairs):
    expected = {tuple(pair.replace("_", " ").split(">")): 1 for pair in pairs.split()}
    assert edges_of(tmp_path, text) == expected


def test_repeats_add_up_if_and_only_if_there_are_weights(tmp_path):
    assert edges_of(tmp_path, "from,to,weight\n" + "a,b,1\n" * 3) == {("a", "b"): 3}
    assert edges_of(tmp_path, "from,to\n" + "a,b\n" * 3) == {("a", "b"): 1}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("# one\nTitle\nfrom,to\na,b\n\n# note\nb,c\n", "skipped 2 lines above the data"),
        ("# one\nTitle\nfrom,to\na,b\n\n# note\nb,c\n", "skipped 2 empty or comment lines"),
        ("from,to\na,b\n#c,d\n", "took 1 lines that start with # or % for rows"),
        ("from,to,weight\na,b,\nb,c,2\n", "filled in 1 missing weights with 1"),
        ("user,friend\nann,bob\n", "took the first row, ['user', 'friend'], for an edge"),
        ("0,1\n0,2\n1,2\n", "for an edge (pass --header if these are pandas' default titles)"),
        ("from,to\nann,NA\n", "kept 1 unusual names as nodes, such as 'NA'"),
        ("1 2\n2 3\n3 4\nthe end", "kept 2 unusual names as nodes, such as 'end'"),
        ("1 2\n2 3\n3 4\n(3 rows)", "skipped 1 empty or comment lines"),
        ("1 2\n2 3\n# the last line", "skipped 1 empty or comment lines"),
        ('from,to\na,"b,c"\nb,c\n', "took 'b,c' for one node, not for a list of targets"),
        ("from,to\nann,bob\nBOB,cy\n", "kept apart 1 names that differ from another only in case"),
    ],
)
def test_the_statement_counts_what_was_dropped_or_assumed(tmp_path, text, phrase):
    assert phrase in load(write(tmp_path, text)).statement


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("edge,a,b\n7,1,2\n8,2,3", "--source-column", {"source_column": "a", "target_column": "B"}),
        (
            "0,1,2\n1,2,3\n2,1,2\n3,2,3\n4,1,2",
            "--source-column",
            {"source_column": "2", "target_column": "3"},
        ),
        ("1,knows,2\n2,knows,3", None, {"target_column": "3"}),
        ("1 2 1500000000\n2 3 1500000009", "not a time", {"weights": False}),
        ("1,2,x;y\n2,3,y;z", "got 'x;y'.*--no-weights", {"weights": False}),
        ("0,1,2\n1,2,0.5\n2,3,0.1", "--header or --no-header", {"header": True}),
    ],
)
def test_an_option_settles_unclear_columns(tmp_path, text, message, options):
    if message:
        with pytest.raises(DatasetError, match=message):
            edges_of(tmp_path, text)
    assert edges_of(tmp_path, text, **options) == PATH


def test_the_weights_can_be_any_column(tmp_path):
    text = "cost,from,to,weight\n0.5,1,2,7\n1200,2,3,7"
    assert edges_of(tmp_path, text, weight_column="cost") == WEIGHTED
    with pytest.raises(DatasetError, match=r"--weight-column.*'price'.*'cost', 'from'"):
        edges_of(tmp_path, text, weight_column="price")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "got none"),
        ("source,target\n", "below the header"),
        ("1\n2\n3\n", "two or more fields in each row"),
        ("1 2\n2 3\n3 4\n4", "row 4: .*expected a source and a target"),
        ("1 2\n2 3 5\n3 4\n4 5", "row 2: .*expected only 2 fields"),
        ("source,target\n1,2,5\n2,3,7", "row 2: .*expected only 2 fields"),
        ("source,target\n1,2,5\n#c,2\n2,3,7", "row 2: .*expected only 2 fields"),
        ('from,to\na,"b\nb,c\n', "row 2: expected quotes around whole fields"),
        ("from,to\na,b\nfrom,to\n", "not the header again"),
        ("0,1\n10,20\n20,30", "--header or --no-header"),
        ("0,1\n1,2\n1,3\n2,3\n3,4\n4,1", "--header or --no-header"),
        ("0 1\n" + "a b\nb c\n" * 5, "--header or --no-header"),
        ("#Drug Gene\nx y\n" + "a b\nb c\n" * 50, "--header or --no-header"),
        ("3 3 10\n" + "1 2 0.5\n2 3 1\n" * 5, "row 1: .*not the graph's size"),
        ("0,1,1,2,3,4\n1,0,2,1,4,3", "edge_index"),
        ("from,to\n1,2\n2,NA", "row 3: .*not a missing value"),
        ("Ann Lee E1\nBob Ray E2", "a space needs quotes"),
        ('from,to,w\na,b,"1,200"', "no thousands separator"),
        ("V1,V2\n" + "a,b\nb,c\n" * 5, "--header or --no-header"),
        (",2\n2,3\n3,4\n", "row 1: .*expected a source"),
        ("0 1 0 1 0\n1 0 1 0 1\n" * 2 + "0 1 0 1 0", "square matrix"),
        ("0 1 0\n1 0 1\n0 1 0", "square matrix"),
        (";a;b;c\na;0;1;0\nb;0;0;1\nc;1;0;0", "square matrix"),
        ("1\t2\n2\t3\n3\t\\N", "row 3: .*not a missing value"),
        ("from,to\n1,2\n2,3\n3,None", "row 4: .*not a missing value"),
        ("from,to\n7,1.23457E+11", "row 2: .*no spreadsheet has rounded"),
        ("Person A,Person B\nann,bob", "--header or --no-header"),
        (",1,2\n,2,3\n,3,4", "row 1: .*--source-column"),
        ("1 2 1289241911.72836", "not a time"),
        ("(1, 2)\n(2, 3)", "not pieces of a tuple"),
        ('from,to\n1,"[2, 3]"\n2,[3]', "not an adjacency list"),
        ("#write.py\n# GMT Mon\n# \n0 1 2\n1 2 3\n", "networkx's adjacency list"),
        ("c roads\np sp 3 2\na 1 2 5\na 2 3 7", "DIMACS"),
        ("nodedef>name VARCHAR,label VARCHAR\na,A", "GDF"),
        ("digraph G {\n a -> b;\n}", "DOT"),
        ("1,2,-1\n", "no negative value"),
        ("1,2,1e99\n", "finite"),
        ("1\0,2\0", "UTF-8"),
        ('<?xml version="1.0"?>\n<gexf a="b">', "got XML"),
    ],
)
def test_bad_edge_lists(tmp_path, text, message):
    with pytest.raises(DatasetError, match=message):
        load(write(tmp_path, text))


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("readme.html", "About")
        archive.writestr("g.edges", data)
    return buffer.getvalue()


def tarred(data):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        for name in ("g/README.g", "g/meta.g", "g/out.g"):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zipped, tarred])
def test_compressed_files(tmp_path, pack):
    path, data = tmp_path / "edges", pack(b"1 2\n2 3\n")
    path.write_bytes(data)
    assert named_edges(load(path, **STORED)) == PATH
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(DatasetError, match="truncated or damaged"):
        load(path)
