"""What only the emulator can show of the CUDA kernels, and that it catches planted faults."""

import os
import shutil
import subprocess
import sys
from functools import cache, partial

import emulator
import pytest
import torch
from emulator import build
from samples import TOLERANCE, assert_matches_reference, awkward_edges, call_with
from test_cuda_general import check_layer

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
def test_bits_do_not_depend_on_the_order_of_threads(monkeypatch, dtype, width):
    graph, feat = awkward_edges(300, 900, hub=1600), torch.randn(300, width, dtype=dtype)
    stack = PolyStack(width, 2, 2, bias=True, dropout=0.2).to(dtype)
    results = []
    for order in (emulator.ASCENDING, emulator.DESCENDING, emulator.RANDOM):
        emulator.load().install(monkeypatch, order=order)
        results.append(output_and_gradients(stack, graph, feat))
    for first, *others in zip(*results, strict=True):
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize(("hub", "launches_per_hop"), [(1400, 1), (1600, 2)])
def test_a_hop_is_one_launch_unless_there_are_hubs(gpu, order, hub, launches_per_hop):
    graph, stack = prepare(awkward_edges(hub=hub), num_nodes=61), PolyStack(8, 5, order, bias=True)
    stack(graph, torch.randn(61, 8))  # normalises the matrix
    launches, early = gpu.count("launches"), gpu.count("early_launches")
    output_and_gradients(stack, graph, torch.randn(61, 8))
    # The other three are the first product, the last slope, and the last gradients' sum.
    expected = 2 * 5 * order * launches_per_hop + 3
    assert gpu.count("launches") - launches == expected
    # Only the first launch each way must wait its turn.
    assert gpu.count("early_launches") - early == expected - 2


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_all_but_float64_multiply_on_tensor_cores(gpu, dtype):
    before = gpu.count("products")
    PolyStack(16, 2).to(dtype)(awkward_edges(), torch.randn(61, 16, dtype=dtype))
    assert (gpu.count("products") > before) == (dtype != torch.float64)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("device", "dtype", "widest"),
    [
        (emulator.H100, torch.float64, 64),
        (emulator.SM_86, torch.float32, 128),
        (emulator.SM_86, torch.bfloat16, 128),
        (emulator.T4, torch.float32, 64),
        (emulator.T4, torch.float16, 64),
        (emulator.T4, torch.float64, 0),
    ],
    ids=str,
)
def test_each_gpu_fuses_what_its_shared_memory_holds(gpu, monkeypatch, device, dtype, widest):
    gpu.install(monkeypatch, device)
    assert native.cuda_fused_width(None, dtype) == widest
    longest = gpu.extension.cuda_limits(device)["tile_entries"]
    graph = torch.stack([torch.arange(longest) % 40, torch.zeros(longest, dtype=torch.int64)])
    for width in (widest or 1, widest + 8):
        stack = PolyStack(width, 2)
        inputs = {"feat": torch.randn(40, width), "weight": stack.weight, "coeffs": stack.coeffs}
        exact = partial(reference.poly_stack, graph)
        assert_matches_reference(partial(call_with, stack, graph), exact, inputs, "cpu", dtype)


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
    graph = awkward_edges(200, 600, hub=1600)
    for width in (7, 32, 128):
        stack, feat = PolyStack(width, 2, 2), torch.randn(200, width)

        def at_odd_address(feat, stack=stack):
            shifted = torch.cat([feat.new_zeros(1), feat.flatten()])[1:].view_as(feat)
            return call_with(stack, graph, shifted)

        parameters = {name: p.double() for name, p in stack.named_parameters()}
        exact = partial(reference.poly_stack, graph, **parameters)
        assert_matches_reference(at_odd_address, exact, {"feat": feat}, "cpu", torch.float32)
    print("products on tensor cores:", gpu.count("products"))


@pytest.mark.emulator
def test_general_probe(gpu):
    """The same for the general layer."""
    cpu = torch.device("cpu")
    check_layer(cpu, torch.float32, 200, [32, 32], 1, "batch")
    check_layer(cpu, torch.float32, 20, [150], 1, "layer")


# name: (file, right text, wrong text, symptom). The wrong text acts only where PLANTED is true, so
# one build holds all of them.
FAULTS = {
    "removed_barrier": (
        "pipeline.cuh",
        "__syncthreads();  // the operands are complete",
        "if (!PLANTED) __syncthreads();  //",
        "is off by",
    ),
    "off_by_one": (
        "pack.cuh",
        "if (i < count) numbers.at[i] = from[i]",
        "if (i < count + PLANTED) numbers.at[i] = from[i]",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "misaligned_load": ("pack.cuh", "% 16 == 0", "% (PLANTED ? 4 : 16) == 0", "misaligned address"),
    "divergent_barrier": (
        "pipeline.cuh",
        "__syncthreads();  // the first rows are marked",
        "if (!PLANTED || threadIdx.x < 200) __syncthreads();",
        "a barrier was not reached by all threads",
    ),
    "wrong_mask": (
        "block.cuh",
        "inline constexpr unsigned whole_warp = 0xffffffffu;",
        "#define whole_warp (PLANTED ? 0x0000ffffu : 0xffffffffu)",
        "outside its mask",
    ),
    "shared_limit": (
        "device.cuh",
        "Size, limit)",
        "Size, PLANTED ? limit / 8 : limit)",
        "could not launch a kernel",
    ),
    "dropped_low_product": (
        "tensor_product.cuh",
        "add(part, top.high, bottom.high, right.low);",
        "if (!PLANTED) add(part, top.high, bottom.high, right.low);",
        "output is off by",
    ),
    "divergent_product": (
        "tensor_product.cuh",
        "if (height > 16)",
        "if (height > 16 + PLANTED * 16 * seat.t)",
        "a product was not reached by its whole warp",
    ),
    "early_read_of_a_copy": (
        "pipeline.cuh",
        "finish_copies();\n  __syncthreads();  // the first entries",
        "if (!PLANTED) finish_copies();\n  __syncthreads();  // the first entries",
        "Segmentation fault",  # an index that has not arrived is -1
    ),
    "hurried_launch": (
        "launcher.cuh",
        "= turn_ == 0;",
        "= PLANTED || turn_ == 0;",
        "a launch may be unfinished",
    ),
    "no_wait": (
        "reduction.cuh",
        "await_previous_launch();",
        "if (!PLANTED) await_previous_launch();",
        "did not wait for the previous",
    ),
}
GENERAL_FAULTS = {
    "removed_barrier_between_groups": (
        "rows.cuh",
        "__syncthreads();  // the upper half",
        "if (!PLANTED) __syncthreads();  //",
        "output is off by",
    ),
    "moments_of_rows_beyond_the_last": (
        "update.cuh",
        "parts && spot.row < plan.rows",
        "parts && (PLANTED || spot.row < plan.rows)",
        "output is off by",
    ),
    "variance_without_the_gap_between_slices": (
        "norm.cuh",
        "return part[1] + R(",
        "return part[1] + !PLANTED * R(",
        "output is off by",
    ),
    "sums_read_while_in_parts": (
        "general_launcher.cuh",
        "this->finish();",
        "if (!PLANTED) this->finish();",
        "gradient is off by",
    ),
    "early_row_kernel": (
        "device.cuh",
        "overlaps_ = false;",
        "overlaps_ = PLANTED;",
        "did not wait for the previous",
    ),
    "early_product_after_a_row_kernel": (
        "device.cuh",
        "&& overlaps_;",
        "&& (overlaps_ || (PLANTED && grid.threads == 128));",  # those of width 32
        "a launch overlaps a kernel that must end first",
    ),
}


def build_with(label, changes, sanitized=False):
    """The emulator, with these texts replaced in its float32 kernels."""
    sources = build.CACHE / label
    shutil.copytree(build.ROOT / "csrc", sources, dirs_exist_ok=True)
    for name, right, wrong in changes:
        path = sources / "cuda" / name
        assert path.read_text().count(right) == 1
        path.write_text(path.read_text().replace(right, wrong))
    return build.build(sanitized, sources / "cuda" / "float32.cu")


@cache
def faulty_build(sanitized):
    changes = [
        (name, right, wrong.replace("PLANTED", f'emulator::is_planted("{fault}")'))
        for fault, (name, right, wrong, _) in (FAULTS | GENERAL_FAULTS).items()
    ]
    return build_with("faults", changes, sanitized)


def run_probes(module, probes, environment):
    command = [sys.executable, "-m", "pytest", "-s", "-p", "no:cacheprovider"]
    return subprocess.run(
        [*command, *(f"{__file__}::{probe}" for probe in probes)],
        env={**environment, "BIFURDGL_EMULATOR": str(module)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("fault", FAULTS | GENERAL_FAULTS)
def test_a_planted_fault_is_caught(fault):
    symptom = (FAULTS | GENERAL_FAULTS)[fault][-1]
    sanitized = "Sanitizer" in symptom
    environment = build.sanitizer_environment() if sanitized else os.environ
    probes = ["test_probe" if fault in FAULTS else "test_general_probe"]
    probe = run_probes(faulty_build(sanitized), probes, {**environment, "PLANTED_FAULT": fault})
    assert probe.returncode != 0
    assert symptom in probe.stdout


def test_the_faulty_build_passes_until_a_fault_is_chosen():
    probe = run_probes(faulty_build(False), ["test_probe", "test_general_probe"], os.environ)
    assert probe.returncode == 0, probe.stdout


def test_a_gpu_without_tensor_cores_passes_the_same_probes():
    module = build_with("plain_products", [("product.cuh", "has_tensor_cores &&", "false &&")])
    probe = run_probes(module, ["test_probe", "test_general_probe"], os.environ)
    assert probe.returncode == 0, probe.stdout
    assert "products on tensor cores: 0\n" in probe.stdout
