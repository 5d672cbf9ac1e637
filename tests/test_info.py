"""`bifurdgl info`: the check of the kernels, and what it says of the driver."""

import json

import pytest
import torch

from bifurdgl.cli import main, self_check
from bifurdgl.runtime import native


def test_the_kernels_pass_their_own_check(device):
    state = torch.get_rng_state()
    outcomes = list(self_check.check_kernels(device))
    assert [outcome.passed for outcome in outcomes] == [True] * 4, outcomes
    assert all(outcome.error > 0 for outcome in outcomes)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("wrong", ["tanh", None])
def test_the_check_fails_on_a_wrong_kernel(monkeypatch, capsys, wrong):
    right = self_check.PolyStack
    activation = wrong or (lambda z: z * torch.nan)
    monkeypatch.setattr(self_check, "PolyStack", lambda *a, **k: right(*a, activation, **k))
    monkeypatch.setattr(self_check, "_WIDTHS", (7,))
    assert main(["info", "--check", "--json"]) == 1
    outcomes = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["check"]
    assert len(outcomes) >= 4 and not any(outcome["passed"] for outcome in outcomes)
    assert main(["info", "--check"]) == 1
    assert "cpu float32       FAILED" in capsys.readouterr().out


def test_the_check_fails_if_only_the_general_layer_is_wrong(monkeypatch):
    right = self_check.PolyStack

    def wrong(*sizes, **options):
        return right(*sizes, **options | ({"keep": 0.1} if "keep" in options else {}))

    monkeypatch.setattr(self_check, "PolyStack", wrong)
    monkeypatch.setattr(self_check, "_WIDTHS", (7,))
    assert not any(outcome.passed for outcome in self_check.check_kernels(torch.device("cpu")))


@pytest.mark.parametrize(("driver", "is_old"), [(12040, True), (13000, False), (0, False)])
def test_info_tells_when_the_driver_is_too_old(monkeypatch, capsys, driver, is_old):
    monkeypatch.setattr(native, "HAS_CUDA", True)
    monkeypatch.setattr(native.extension, "cuda_versions", lambda: (13010, driver), raising=False)
    assert main(["info"]) == 0
    warning = "built with CUDA 13.1, but the driver supports only"
    assert (warning in capsys.readouterr().out) == is_old
