"""What only the emulator can show of the CUDA kernels, and that it catches planted faults."""

import os
import shutil
import subprocess
import sys
from functools import partial

import emulator
import pytest
import torch
from emulator import build
from samples import assert_matches_reference, awkward_edges, call_with

from bifurdgl import poly_aggregate, prepare, reference
from bifurdgl.nn import PolyStack
from bifurdgl.runtime import native


@pytest.fixture
def gpu(monkeypatch):
    emulator.load().install(monkeypatch)
    return emulator.load()


def output_and_gradients(stack, graph, feat):
    torch.manual_seed(1)
    out = stack(graph, feat.requires_grad_())
    return out, *torch.autograd.grad(out.square().sum(), [feat, *stack.parameters()])


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [24, 63, 128])
def test_bits_depend_on_neither_thread_order_nor_shared_memory(monkeypatch, dtype, width):
    graph, feat = awkward_edges(300, 900, hub=600), torch.randn(300, width, dtype=dtype)
    stack = PolyStack(width, 2, 2, bias=True, dropout=0.2).to(dtype)
    results = []
    for device, order in [
        (emulator.H100, emulator.ASCENDING),
        (emulator.SM_86, emulator.DESCENDING),
        (emulator.SM_86, emulator.RANDOM),
    ]:
        emulator.load().install(monkeypatch, device, order)
        results.append(output_and_gradients(stack, graph, feat))
    for first, *others in zip(*results, strict=True):
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize(("hub", "launches_per_hop"), [(100, 1), (600, 2)])
def test_a_hop_is_one_launch_unless_there_are_hubs(gpu, order, hub, launches_per_hop):
    graph, stack = prepare(awkward_edges(hub=hub), num_nodes=61), PolyStack(8, 5, order, bias=True)
    stack(graph, torch.randn(61, 8))  # normalises the matrix
    before = gpu.launches
    output_and_gradients(stack, graph, torch.randn(61, 8))
    # The other three are the first product, the last slope, and the last gradients' sum.
    assert gpu.launches - before == 2 * 5 * order * launches_per_hop + 3


def test_the_current_device_is_restored(gpu, monkeypatch):
    gpu.install(monkeypatch, emulator.SM_86)
    poly_aggregate(awkward_edges(), torch.randn(61, 8), [0.5, 0.5])
    assert gpu.runtime.emulator_current_device() == emulator.H100


def test_a_failed_launch_raises(gpu, monkeypatch):
    foreign_stream = native.target(None)._replace(device_index=emulator.SM_86)
    monkeypatch.setattr(native, "target", lambda device: foreign_stream)
    with pytest.raises(RuntimeError, match="CUDA could not launch a kernel: invalid stream"):
        poly_aggregate(awkward_edges(), torch.randn(61, 8), [0.5, 0.5])
    assert gpu.runtime.emulator_current_device() == emulator.H100


@pytest.mark.emulator
def test_probe(gpu):
    """What each faulty build below must fail."""
    graph = awkward_edges(200, 600, hub=600)
    for width in (7, 128):
        stack, feat = PolyStack(width, 2, 2), torch.randn(200, width)

        def at_odd_address(feat, stack=stack):
            shifted = torch.cat([feat.new_zeros(1), feat.flatten()])[1:].view_as(feat)
            return call_with(stack, graph, shifted)

        parameters = {name: p.double() for name, p in stack.named_parameters()}
        exact = partial(reference.poly_stack, graph, **parameters)
        assert_matches_reference(at_odd_address, exact, {"feat": feat}, "cpu", torch.float32)


# name: (file, right text, wrong text, symptom)
FAULTS = {
    "removed_barrier": (
        "gather.cuh",
        "__syncthreads();  // every part of every row is summed",
        "",
        "output is off by",
    ),
    "off_by_one": (
        "pack.cuh",
        "if (i < count) pack.at[i]",
        "if (i <= count) pack.at[i]",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "misaligned_load": ("pack.cuh", "% alignof(Pack<T>) == 0", "% 4 == 0", "misaligned address"),
    "divergent_barrier": (
        "gather.cuh",
        "__syncthreads();  // the entries are staged",
        "if (threadIdx.x < 200) __syncthreads();",
        "a barrier was not reached by all threads",
    ),
    "wrong_mask": ("block.cuh", "0xffffffffu", "0x0000ffffu", "outside its mask"),
    "shared_limit": ("launcher.cuh", "48 * 1024", "480 * 1024", "could not launch a kernel"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    name, right, wrong, symptom = FAULTS[fault]
    sources = build.CACHE / fault
    shutil.copytree(build.ROOT / "csrc", sources, dirs_exist_ok=True)
    path = sources / "cuda" / name
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    sanitized = "Sanitizer" in symptom
    module = build.build(sanitized, sources / "cuda" / "float32.cu")
    environment = build.sanitizer_environment() if sanitized else os.environ
    probe = subprocess.run(
        [sys.executable, "-m", "pytest", "-s", "-p", "no:cacheprovider", f"{__file__}::test_probe"],
        env={**environment, "BIFURDGL_EMULATOR": str(module)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert probe.returncode != 0
    assert symptom in probe.stdout
