import math
import os

import emulator
import pytest
import torch
from hypothesis import HealthCheck, settings

from bifurdgl.runtime import native

QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **QUIET)
# 10,000 cases in all, over the instruction sets and the emulator.
LONG = math.ceil(10_000 / (len(native.CPU_BACKENDS) + 1))
settings.register_profile("long", max_examples=LONG, derandomize=True, **QUIET)
settings.load_profile(os.environ.get("BIFURDGL_TEST_PROFILE", "quick"))

if "BIFURDGL_EMULATOR" in os.environ:  # a sanitized build, which stands in for the whole extension
    native.extension = emulator.load().extension
    native.CPU_BACKENDS = dict(native.extension.cpu_backends())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_configure(config):
    config.addinivalue_line("markers", "emulator: runs the CUDA kernels on the host")
    config.addinivalue_line("markers", "cuda: needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(
    params=[
        *native.CPU_BACKENDS,
        pytest.param("emulator", marks=pytest.mark.emulator),
        *([pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else []),
    ]
)
def device(request, monkeypatch):
    """Runs a test once on each backend, and gives the device to put its tensors on."""
    if request.param == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    if request.param == "emulator":
        emulator.load().install(monkeypatch)
    else:
        monkeypatch.setattr(native, "instruction_set", request.param)
    return torch.device("cpu")


@pytest.fixture
def threads():
    """A function that sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def dgl():
    return pytest.importorskip("dgl")
