"""The products of AVX512-BF16, on any processor, through a stand-in for its instruction."""

import importlib.util
from functools import partial

import pytest
import torch
import unsynchronised
from samples import assert_matches_reference, awkward_edges, call_with
from test_kernels import check_module

from bifurdgl import reference
from bifurdgl.nn import PolyConv, PolyStack
from bifurdgl.runtime import native

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def extension():
    spec = importlib.util.spec_from_file_location("pairs._C", unsynchronised.build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def by_pairs(extension, monkeypatch):
    monkeypatch.setattr(native, "CPU_BACKENDS", dict(extension.cpu_backends()))
    monkeypatch.setattr(native, "instruction_set", "baseline")


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bfloat16, 0), (torch.float16, 2**-10)])
def test_only_bfloat16_rounds_the_weight(dtype, expected):
    stack = PolyStack(2, 1, 0, None)
    stack.weight.data = torch.tensor([[[1 + 2**-10, 0], [-1, 0]]])
    assert stack(torch.tensor([[0], [0]]), torch.ones(1, 2, dtype=dtype))[0, 0] == expected


def test_sums_stay_float32():
    conv = PolyConv(1025, 1, 0, None)
    conv.weight.data.fill_(1)
    feat = torch.tensor([[512.0] + [1.0] * 1024], dtype=torch.bfloat16)
    assert conv(torch.tensor([[0], [0]]), feat).item() == 1536


@pytest.mark.parametrize("width", [1, 7, 8, 33, 130])
@pytest.mark.parametrize("nodes", [61, 300])
def test_a_stack_at_any_width(nodes, width):
    check_module(CPU, torch.bfloat16, awkward_edges(), nodes, PolyStack(width, 2, 2, bias=True))


@pytest.mark.parametrize("sizes", [(1, 9), (9, 1), (71, 16), (16, 71)])
def test_a_layer_that_changes_the_width(sizes):
    check_module(CPU, torch.bfloat16, awkward_edges(), 61, PolyConv(*sizes, 2, bias=True))


@pytest.mark.parametrize("width", [5, 32])
def test_the_general_layer(width):
    options, graph = {"keep": 0.5, "step": 0.5, "feature_norm": "layer"}, awkward_edges()
    stack = PolyStack(width, 3, channel_filter=True, **options)
    inputs = {"feat": torch.randn(61, width), **dict(stack.named_parameters())}
    exact = partial(reference.poly_stack, graph, **options)
    assert_matches_reference(partial(call_with, stack, graph), exact, inputs, CPU, torch.bfloat16)
