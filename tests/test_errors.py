"""Bad input gets an error that names the argument, and never reaches native code."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from op_samples import op_samples

from bifurdgl import poly_aggregate, prepare
from bifurdgl.graph import Matrix, Pattern
from bifurdgl.nn import PolyConv, PolyStack

PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


def corrupt_scipy(field, position, value):
    matrix = scipy.sparse.csr_matrix(np.ones((3, 3)))
    getattr(matrix, field)[position] = value
    return matrix


def corrupt_torch(layout, value):
    if layout == "coo":
        return torch.sparse_coo_tensor([[0], [value]], [1.0], (3, 3), check_invariants=False)
    return torch.sparse_csr_tensor([0, value, 1, 1], [0], [1.0], (3, 3), check_invariants=False)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("graph", lambda: "cora", "graph must be a DGLGraph.*got str"),
        ("graph", lambda: PATH.float(), "edge_index.*torch.int64.*got torch.float32"),
        ("graph", lambda: PATH.T, r"edge_index.*\(2, any\), got \(4, 2\)"),
        ("graph", lambda: PATH + 1, r"source ids must lie in \[0, 3\), got 3"),
        ("graph", lambda: PATH - 1, "source ids.*got -1"),
        ("graph", lambda: PATH + 2**32, "source ids.*got 4294967298"),
        ("graph", lambda: prepare(PATH, num_nodes=9), "feat must have 9 rows.*got 3"),
        ("graph", lambda: scipy.sparse.coo_matrix((2**31, 2**31)), "at most 2,147,483,646 nodes"),
        ("graph", lambda: corrupt_scipy("indices", 0, 10**9), "graph must be a valid sparse"),
        ("graph", lambda: corrupt_scipy("indptr", 1, 10**9), "graph must be a valid sparse"),
        ("graph", lambda: corrupt_scipy("indptr", 3, 0), "graph must be a valid sparse"),
        ("graph", lambda: corrupt_torch("coo", 10**9), "graph must be a valid sparse"),
        ("graph", lambda: corrupt_torch("csr", 10**9), "graph's rowptr must rise"),
        ("feat", lambda: np.ones((3, 2)), "feat must be a torch.Tensor, got ndarray"),
        ("feat", lambda: torch.ones(3, 2).long(), "feat must have dtype.*got torch.int64"),
        ("feat", lambda: torch.ones(3, 2).to_sparse(), "feat must be a dense tensor"),
        ("feat", lambda: torch.ones(3, 2, device="meta"), "feat must be on a cpu or cuda.*meta"),
        ("feat", lambda: torch.tensor(1.0), "feat must have one row for each node"),
        ("coeffs", list, "coeffs must have at least one"),
        ("coeffs", lambda: 0.5, "coeffs must be a tensor or a sequence"),
        ("coeffs", lambda: ["a"], "each of coeffs must be a number"),
        ("coeffs", lambda: torch.ones(2, 2), r"coeffs must have shape \(any\), got \(2, 2\)"),
        ("activation", lambda: "sine", "activation.*'sin'.*got 'sine'"),
        ("norm", lambda: "sym", "norm must be one of 'both'.*got 'sym'"),
        ("basis", lambda: "fourier", "basis.*'monomial'.*got 'fourier'"),
        ("edge_weight", lambda: torch.ones(5), r"edge_weight must have shape \(4\), got \(5,\)"),
        ("edge_weight", lambda: torch.ones(4, device="meta"), "edge_weight must be on device cpu"),
        ("bias", lambda: torch.ones(3), r"bias must have shape \(2\), got \(3,\)"),
    ],
)
def test_each_argument_of_poly_aggregate(name, make, message):
    arguments = {"graph": PATH, "feat": torch.ones(3, 2), "coeffs": [0.5, 0.5], name: make()}
    with pytest.raises((TypeError, ValueError), match=message):
        poly_aggregate(**arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prepare(prepare(PATH), num_nodes=5), "num_nodes must be graph's own 3, got 5"),
        (lambda: prepare(torch.eye(2).to_sparse().requires_grad_()), "values as edge_weight"),
        (lambda: PolyConv(0, 2), "in_feats must be at least 1, got 0"),
        (lambda: PolyConv(2, 2.0), "out_feats must be an integer, got float"),
        (lambda: PolyConv(2, 2, -1), "order must be at least 0, got -1"),
        (lambda: PolyConv(2, 2, coeffs=[1, 2, 3]), r"coeffs, for order 1, must have shape \(2\)"),
        (lambda: PolyStack(2, 0), "num_layers must be at least 1"),
        (lambda: PolyStack(2, 2, dropout=1.5), r"dropout must be .* \[0, 1\], got 1.5"),
        (lambda: PolyStack(2, 2, activation="gelu"), "activation.*got 'gelu'"),
        (lambda: PolyStack(2, 2, keep="half"), "keep must be a number, got str 'half'"),
        (lambda: PolyStack(2, 2, keep=torch.ones(())), "keep must be a number, got Tensor"),
        (lambda: PolyStack(2, 2, step=float("nan")), "step must be a finite number.*got nan"),
        (lambda: PolyStack(2, 2, period=0), "period must be at least 1, got 0"),
        (lambda: PolyStack(2, 2, period=1.5), "period must be an integer, got float"),
        (lambda: PolyStack(2, 2, period=3), "period must be at most num_layers, 2, got 3"),
        (lambda: PolyStack(2, 2, feature_norm="group"), "feature_norm.*'batch'.*got 'group'"),
        (lambda: PolyStack(2, 2, feature_norm="fixed"), "feature_norm.*'batch'.*got 'fixed'"),
        (lambda: PolyStack(2, 2, feature_norm=True), "feature_norm.*got True"),
        (lambda: PolyStack(2, 2, coeffs=torch.ones(2, 2)), r"coeffs.*got \(2, 2\)"),
        (
            lambda: PolyStack(2, 2, channel_filter=True, coeffs=torch.ones(2, 3)),
            r"coeffs.*got \(2, 3\)",
        ),
        (
            lambda: poly_aggregate(PATH, torch.ones(3, 2), torch.ones(2, 3), channel_filter=True),
            r"coeffs must have shape \(any, 2\), got \(2, 3\)",
        ),
        (
            lambda: poly_aggregate(PATH, torch.ones(3, 2), torch.ones(2), channel_filter=True),
            r"coeffs must have shape \(any, 2\), got \(2,\)",
        ),
        (lambda: PolyStack(2, 2)(PATH, torch.ones(3, 5)), r"\(N, ..., 2\), got \(3, 5\)"),
        (lambda: PolyConv(2, 2)(PATH, torch.ones(3, 2).double()), "float32, got torch.float64"),
    ],
)
def test_each_argument_of_the_modules(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("activation", ["sin", torch.nn.functional.gelu])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: 0.5, "field must be a torch.Tensor, got float"),
        (lambda: torch.ones(2), r"field must have shape \(3, 2\) or \(4, 3, 2\), got \(2,\)"),
        (lambda: torch.ones(1, 2), r"field must have shape.*got \(1, 2\)"),
        (lambda: torch.ones(3, 1), r"field must have shape.*got \(3, 1\)"),
        (lambda: torch.ones(2, 3, 2), r"field must have shape.*got \(2, 3, 2\)"),
        (lambda: torch.ones(3, 2).double(), "field must have dtype.*float32, got torch.float64"),
        (lambda: torch.ones(3, 2).to_sparse(), "field must be a dense tensor"),
        (lambda: torch.ones(3, 2, device="meta"), "field must be on device cpu, got meta"),
    ],
)
def test_a_bad_field_is_named_and_leaves_the_statistics(make, message, activation):
    stack = PolyStack(2, 4, 1, activation, period=2, feature_norm="batch")
    with pytest.raises((TypeError, ValueError), match=message):
        stack(PATH, torch.ones(3, 2), field=make())
    assert stack.num_batches_tracked == 0


@pytest.mark.parametrize("activation", ["sin", torch.nn.functional.gelu])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["coeffs", "bias", "norm_weight", "norm_bias", "running_var"])
def test_a_general_stack_refuses_state_of_another_width(name, training, activation):
    options = {"period": 2, "feature_norm": "batch", "channel_filter": True, "bias": True}
    stack = PolyStack(4, 3, 1, activation, **options).train(training)
    tensor = getattr(stack, name)
    tensor.data = tensor.data[..., :3]
    with pytest.raises((ValueError, RuntimeError), match="must"):
        stack(PATH, torch.randn(3, 4))


@pytest.mark.parametrize("name", op_samples())
def test_registered_ops_refuse_each_tensor_that_is_too_small_or_of_another_dtype(name):
    op, arguments = getattr(torch.ops.bifurdgl, name), op_samples()[name]
    op(*arguments)
    for i, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            # One seed, without an axis, is a valid one for every layer.
            wrong_axes = argument[None] if argument.dtype == torch.int64 else argument.flatten()[0]
            for spoiled in (argument[:0], argument.to(torch.int8), wrong_axes):
                with pytest.raises((TypeError, ValueError), match="must"):
                    op(*arguments[:i], spoiled, *arguments[i + 1 :])


@pytest.mark.parametrize("name", ["hop", "edge_dot", "stack", "stack_forward", "stack_backward"])
@given(data=st.data())
def test_registered_ops_notice_indices_changed_after_a_good_call(name, data):
    op, arguments = getattr(torch.ops.bifurdgl, name), op_samples()[name]
    op(*arguments)
    indices = [a for a in arguments if getattr(a, "dtype", None) == torch.int32]
    target = data.draw(st.sampled_from(indices))
    wild = st.integers(-(2**31), -1) | st.integers(5, 2**31 - 1)
    target[data.draw(st.integers(0, 3))] = data.draw(wild)
    with pytest.raises(ValueError, match=r"rowptr must rise|col must lie"):
        op(*arguments)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_a_missing_extension_says_how_to_build_it():
    result = run_python("import sys; sys.modules['bifurdgl._C'] = None; import bifurdgl")
    assert "extension is not built" in result.stderr and "pip install" in result.stderr


def test_the_instruction_set_can_be_forced_and_import_stays_light():
    code = """import sys, bifurdgl
print(bifurdgl.runtime.native.instruction_set, {'dgl', 'scipy', 'pyarrow'} & set(sys.modules))"""
    assert run_python(code, BIFURDGL_CPU="baseline").stdout == "baseline set()\n"
    assert "BIFURDGL_CPU must be one of" in run_python(code, BIFURDGL_CPU="avx9").stderr


OUT_OF_MEMORY = """
import resource, torch
from bifurdgl.graph import Matrix, Pattern
from bifurdgl.nn import PolyStack
graph, feat = torch.tensor([[0], [1]]), torch.ones(100_000, 16)
before = PolyStack(16, 2)
expected = before(graph, feat)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30, in_use + 2**30))
try:
    PolyStack(16, 1000)(graph, feat)
except MemoryError:
    print("raised", torch.equal(before(graph, feat), expected))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_raises_and_leaves_the_library_usable():
    result = run_python(OUT_OF_MEMORY)
    assert result.stdout == "raised True\n", result.stderr


def test_an_op_checks_a_callers_indices_again_after_an_unseen_change():
    rowptr, col = torch.tensor([0, 1, 2]).int(), torch.tensor([0, 1]).int()
    matrix = Matrix(Pattern(rowptr, col, 2, trusted=False), torch.ones(2))
    arguments = *matrix.arguments(), torch.ones(2, 16), 1.0, None, 0.0, None, 0.0
    torch.ops.bifurdgl.hop(*arguments)
    col.numpy()[0] = 2
    with pytest.raises(ValueError, match="col must lie in"):
        torch.ops.bifurdgl.hop(*arguments)


@pytest.mark.parametrize("spoil", [lambda t: t[..., :1], torch.Tensor.half], ids=["shape", "dtype"])
@pytest.mark.parametrize("spoiled", range(3))
def test_a_saved_tensor_that_a_hook_has_spoiled_is_refused(spoil, spoiled):
    shapes = [(4, 3, 5), (4,), (3, 5)]  # the activations, the matrix's values and the features

    def unpack(tensor):
        return spoil(tensor) if tensor.shape == shapes[spoiled] else tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
        out = PolyStack(5, 2, norm="none")(PATH, torch.ones(3, 5), torch.ones(4))
    with pytest.raises((TypeError, ValueError, IndexError), match=r"must|out of range"):
        out.sum().backward()


@pytest.mark.parametrize("spoil", [lambda t: t[..., :1], torch.Tensor.half], ids=["shape", "dtype"])
@pytest.mark.parametrize("shape", [(4, 3, 5), (3, 2, 5), (1, 3, 5)], ids=["Z", "moments", "field"])
def test_a_general_stack_refuses_a_spoiled_saved_tensor_too(spoil, shape):
    stack, feat = PolyStack(5, 3, keep=1, feature_norm="batch"), torch.randn(3, 5)
    hooks = torch.clone, lambda tensor: spoil(tensor) if tensor.shape == shape else tensor
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        out = stack(PATH, feat, field=feat)
    with pytest.raises((TypeError, ValueError), match="must"):
        out.sum().backward()


@pytest.mark.parametrize("activation", [torch.Tensor.double, lambda z: z[1:], lambda z: z[:, 1:]])
def test_an_activation_that_changes_the_dtype_or_shape_is_refused(activation):
    with pytest.raises((TypeError, ValueError), match="must"):
        PolyStack(4, 2, activation=activation)(PATH, torch.ones(3, 4))
