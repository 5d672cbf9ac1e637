import contextlib
import json
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import pytest
import torch
from scipy import sparse

import bifurdgl
from benchmarks import (
    dense,
    general,
    graphs,
    measure,
    memory,
    report,
    rivals,
    run,
    stacks,
    suites,
    worker,
)
from benchmarks.entry import Entry
from benchmarks.suites import Cell

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

PAIR = ("bifurdgl", "torch CSR")
# The rival needs a LayerNorm, which an old torch lacks in float16.
HALF = "float16" if torch.__version__ >= "2.4" else "bfloat16"
TINY = Cell("stack", "powerlaw:60:4", 5, 2, 3, contenders=PAIR, budget=0)


@pytest.fixture(autouse=True)
def single_calls(monkeypatch):
    monkeypatch.setattr(measure, "_SAMPLE_SECONDS", 1e-9)


def statuses(result):
    return {name: record["status"] for name, record in result["contenders"].items()}


def test_the_oracle_is_the_reference():
    problem = stacks.Problem(replace(TINY, layers=2))
    inputs = [stacks.leaf(t, torch.float64) for t in (problem.feat, problem.weight, problem.coeffs)]
    out = bifurdgl.reference.poly_stack(graphs.adjacency(TINY.graph), *inputs)
    grads = torch.autograd.grad(out, inputs, problem.out_grad.double())
    torch.testing.assert_close(problem.expected, [out, *(grad.flatten() for grad in grads)])


@pytest.mark.parametrize("kind", suites.GENERAL)
@pytest.mark.parametrize("mode", ["train", "infer"])
def test_the_oracle_of_a_general_layer_is_the_reference(kind, mode):
    cell = replace(TINY, kind=kind, layers=24, mode=mode)
    if kind == "relaxation":
        problem, names = general.Relaxation(cell), ["bias", "field"]
        options = {"keep": 0.5, "step": 0.5}
    else:
        problem, names = general.Residual(cell), ["norm_weight", "bias", "norm_bias"]
        options = {"activation": "relu", "keep": 1, "feature_norm": kind.split("_")[1]}
        options |= {"running_mean": torch.zeros(3, 5).double(), "training": mode == "train"}
        options |= {"running_var": torch.ones(3, 5).double()}
    inputs = {
        name: stacks.leaf(getattr(problem, name)[: 60 if name[0] == "f" else 3], torch.float64)
        for name in ("feat", "weight", "coeffs", *names)
    }
    graph = graphs.adjacency(cell.graph)
    results = [bifurdgl.reference.poly_stack(graph, num_layers=3, **inputs, **options)]
    if mode == "train":
        results += torch.autograd.grad(results[0], list(inputs.values()), problem.out_grad.double())
    flat = [torch.cat([t.flatten() for t in parts]) for parts in (problem.expected, results)]
    torch.testing.assert_close(*flat)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mode": "infer"},
        {"dtype": "bfloat16", "limit": True},
        {"dropout": 0.5},
        {"replayed": True},
        {"kind": "loop"},
        {"kind": "aggregate"},
        *({"kind": kind} for kind in suites.GENERAL),
        {
            "kind": "relaxation",
            "dropout": 0.1,
            "contenders": (suites.CHECKPOINTED, "torch CSR folded"),
        },
        {"kind": "residual_batch", "mode": "infer"},
        {"kind": "residual_layer", "dtype": HALF, "contenders": (*PAIR, suites.TWIN)},
        {"kind": "prepare"},
        {"kind": "dominant_mode", "contenders": ("bifurdgl", "SciPy")},
        {"kind": "critical_", "contenders": ("bifurdgl", "SciPy")},
        {"contenders": (suites.CHECKPOINTED, "torch COO")},
        {"contenders": ("bifurdgl TF32", "torch CSR TF32")},
    ],
    ids=str,
)
def test_contenders_agree(changes):
    cell = replace(TINY, **changes)
    result = measure.measure(cell, {})
    assert statuses(result) == dict.fromkeys(cell.contenders, "ok"), result
    assert all(len(record["seconds"]) >= 1 for record in result["contenders"].values())
    assert not cell.limit or result["limit"]["seconds"] > 0


@pytest.mark.parametrize(
    "kind", ["stack", *suites.GENERAL, *suites.DROP_INS, "blocks", "sage_blocks"]
)
def test_dgl_agrees(dgl, kind):
    result = measure.measure(replace(TINY, kind=kind, contenders=("bifurdgl", "DGL")), {})
    assert statuses(result) == {"bifurdgl": "ok", "DGL": "ok"}, result
    assert result["contenders"]["DGL"]["error"] < 1e-4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("form", ["horner", "folded"])
@pytest.mark.parametrize("mode", ["train", "infer"])
def test_a_rival_may_multiply_with_onednn(monkeypatch, form, mode):
    only = {"oneDNN": dense.candidates(torch.empty(0))["oneDNN"]}
    monkeypatch.setattr(dense, "candidates", lambda like: only)
    rival = f"torch CSR {form}"
    cell = replace(TINY, kind="relaxation", mode=mode, contenders=("bifurdgl", rival))
    record = measure.measure(cell, {})["contenders"][rival]
    assert record["variant"].endswith(f"{form}, oneDNN") and record["error"] < 1e-5


def test_a_wrong_gradient_is_caught(monkeypatch):
    def with_wrong_gradient(product, feat, thetas):
        return rivals.horner(product, feat, [2 * theta - theta.detach() for theta in thetas])

    monkeypatch.setitem(rivals.FORMS, "powers", with_wrong_gradient)
    result = measure.measure(TINY, {})
    assert statuses(result) == {"bifurdgl": "ok", "torch CSR": "wrong answer"}
    assert not report.is_sound(result) and report.speedup(result) is None


def test_each_failure_stays_with_its_contender(monkeypatch):
    builders = {
        "bifurdgl": lambda: Entry(lambda: [torch.ones(2)]),
        "greedy": lambda: Entry(lambda: [torch.empty(2**60, dtype=torch.uint8)]),
        "absent": lambda: rivals.library("no_such_library"),
        "different": lambda: Entry(lambda: [torch.tensor([1, float("nan")])]),
        "sound": lambda: Entry(lambda: [torch.ones(2)]),
    }
    monkeypatch.setitem(measure.WORKLOADS, "made up", lambda cell: builders)
    result = measure.measure(Cell("made up", budget=0), {})
    assert list(statuses(result).values()) == [
        "ok",
        "out of memory",
        "missing",
        "wrong answer",
        "ok",
    ]


@pytest.mark.skipif(not memory.MEASURABLE, reason="needs Linux and glibc")
def test_peak_memory_counts_pooled_workspaces():
    cell = replace(TINY, graph="mesh:4096", width=32, layers=32, memory=True)
    entry = stacks.Problem(cell).build("bifurdgl")
    entry.step()  # leaves its buffers idle in the pool
    activations = cell.layers * 4096 * cell.width * 4
    assert activations < memory.peak(entry.step, "cpu")[1]["peak_bytes"] < 4 * activations


def test_the_worker_survives_its_cap_and_a_lost_process(monkeypatch):
    with contextlib.closing(worker.Worker(8 * 10**9)) as runner:
        huge = replace(TINY, graph="mesh:100000", layers=4096, width=8, contenders=PAIR[:1])
        assert statuses(runner.run(huge)) == {"bifurdgl": "out of memory"}
        receive, heard = Connection.recv, [None]

        def killed_during_the_rival(pipe):
            if heard[-1] == "torch CSR":
                runner._process.kill()
                heard.append(None)
                raise EOFError
            heard.append(receive(pipe))
            return heard[-1]

        monkeypatch.setattr(Connection, "recv", killed_during_the_rival)
        assert statuses(runner.run(TINY)) == {"bifurdgl": "ok", "torch CSR": "out of memory"}


def test_the_command_runs_a_users_graph_and_its_report_can_be_remade(tmp_path, capsys):
    graph = tmp_path / "a|$b$.csv"
    graph.write_text("0,1\n1,2\n2,3\n")
    options = ["--graph", str(graph), "--widths", "4", "--orders", "1", "--layers", "2"]
    options += ["--filter", "^stack"]
    assert run.main([*options, "--budget", "0", "--out", str(tmp_path), "--contenders", *PAIR]) == 0
    results = json.loads((tmp_path / "headline.json").read_text())
    assert [(cell["nodes"], cell["edges"]) for cell in results["cells"]] == [(4, 10)] * 2
    table = (tmp_path / "headline.md").read_text(encoding="utf-8")
    assert r"| stack a\|$b$.csv d=4 K=1 train L=2 |" in table
    for suffix in ("md", "png"):
        (tmp_path / f"headline.{suffix}").unlink()
    report.main([str(tmp_path / "headline.json")])
    assert (tmp_path / "headline.md").read_text(encoding="utf-8") == table
    assert (tmp_path / "headline.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "later.json").write_text(json.dumps(results | {"version": 99}))
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "later.json")])
    assert "99" in capsys.readouterr().err


def test_speedup_is_against_the_fastest_rival():
    times = {"ours": [1, 2, 9], "context": [1], "rival": [6, 6, 1]}
    contenders = {role: {"status": "ok", "role": role, "seconds": s} for role, s in times.items()}
    contenders |= {"slow": contenders["rival"] | {"seconds": [60]}, "gone": {"status": "missing"}}
    assert report.speedup({"contenders": contenders}) == 3


def test_half_precision_is_set_beside_our_own_float32():
    times = {"bifurdgl": ("ours", 2), suites.TWIN: ("context", 3), "DGL": ("rival", 8)}
    timed = {name: {"status": "ok", "role": r, "seconds": [s]} for name, (r, s) in times.items()}
    row = report._time_row({"name": "cell", "contenders": timed})
    assert (row["Speed-up"], row["Over float32"]) == ("4.00×", "1.50×")


def test_options_pick_the_general_layers_and_replace_their_graph_and_dropout(capsys):
    options = ["--filter", "relaxation|residual", "--graph", "board:90", "--dropout", "0"]
    assert run.main(["--list", *options]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "headline: relaxation board:90 d=32 K=1 train L=64",
        "headline: residual_batch board:90 d=64 K=1 train L=32",
        "headline: residual_layer board:90 d=64 K=1 train L=32",
    ]


def test_each_instruction_set_has_its_own_compiled_code():
    cells = [replace(TINY, isa=isa) for isa in ("", "baseline", "avx2")]
    assert len({worker.environment(c).get("TORCH_COMPILE_CACHE_KEY_TAG") for c in cells}) == 3


def test_the_grid_leaves_out_a_file_that_is_no_graph(tmp_path, capsys):
    np.savez(tmp_path / "other.npz", numbers=np.arange(3))
    sparse.save_npz(tmp_path / "mesh.npz", graphs.adjacency("mesh:16"))
    files = {cell.graph for cell in suites.grid(tmp_path) if not graphs.is_generated(cell.graph)}
    assert files == {str(tmp_path / "mesh.npz")}
    assert f"Left out {tmp_path / 'other.npz'}: expected" in capsys.readouterr().err


def test_suites_need_no_data_and_the_grid_is_seeded():
    for suite in suites.SUITES.values():
        cells = suite(None)
        assert len({cell.name for cell in cells}) == len(cells) > 0
    grid = suites.grid(None)
    assert grid == suites.grid(None)
    assert {cell.width for cell in grid} == {1, 7, 16, 64, 100, 256, 512}
    assert max(graphs.size(cell.graph)[0] for cell in grid) == 10**6


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--data", "no-such-folder"),
        ("--filter", "nothing"),
        ("--graph", "mesh:x"),
        ("--layers", "0"),
        ("--dropout", "1.5"),
    ],
)
def test_bad_options_are_named(option, value, capsys):
    with pytest.raises(SystemExit):
        run.main([option, value])
    assert value in capsys.readouterr().err.splitlines()[-1]


def test_tf32_is_compared_with_rivals_that_are_at_least_as_precise():
    def timed(role, seconds, tf32=False):
        return {"status": "ok", "role": role, "seconds": [seconds], "tf32": tf32}

    ours = {"ours": timed("ours", 2), "ours TF32": timed("ours", 1, True)}
    cell = {"contenders": ours | {"rival": timed("rival", 8), "TF32": timed("rival", 6, True)}}
    assert report.speedup(cell) == 3
    assert report.speedups_by_precision(cell) == {"Neither with TF32": 4, "Both with TF32": 6}


# The entries and the longest row of each real graph, made symmetric and with loops.
@pytest.mark.parametrize(
    ("name", "entries", "longest"),
    [
        ("texas", 741, 105),
        ("cora", 13_264, 169),
        ("squirrel", 401_907, 1904),
        ("photo", 245_812, 1435),
        ("pubmed", 108_365, 172),
        ("minesweeper", 88_804, 9),
        ("tolokers", 1_049_758, 2139),
    ],
)
def test_a_stand_in_has_the_degrees_of_its_original(name, entries, longest):
    matrix = graphs.adjacency(graphs.resolve(name, None))
    assert (matrix != matrix.T).nnz == 0
    assert matrix.nnz == pytest.approx(entries, rel=0.06)
    assert matrix.getnnz(1).max() == longest
