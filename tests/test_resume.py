"""`bifurdgl train --resume`, and training in two processes."""

import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from bifurdgl import datasets, train
from bifurdgl.cli import main
from bifurdgl.train import loop

DATA = datasets.contextual_block_model(200, 600, 12, 3, words_per_node=8, signal=0.3)
SMALL = "graph.npz --hidden=8 --json --quiet"


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {"node_features": DATA.features, "node_labels": DATA.labels}
    np.savez("graph.npz", edges=np.transpose(DATA.adjacency.nonzero()), **arrays)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `train`, with Ctrl-C in place of a given step, and counts its steps."""
    step = loop.Training._step

    def command(options, interrupt_at=None, status=0):
        def counted(self, batch):
            if command.steps == interrupt_at:
                raise KeyboardInterrupt
            command.steps += 1
            step(self, batch)

        command.steps = 0
        monkeypatch.setattr(loop.Training, "_step", counted)
        assert main(["train", *SMALL.split(), *options.split()]) == (
            130 if interrupt_at else status
        )
        return capsys.readouterr()

    return command


def without_times(text):
    return json.loads(text, object_hook=lambda record: record | {"seconds": 0, "epoch_seconds": 0})


@pytest.mark.parametrize(
    "options",
    [
        "--recipe=diffusion --layers=3 --epochs=40",
        "--recipe=relaxation --layers=3 --epochs=30 --regression",
        "--recipe=normalised --layers=2 --epochs=12 --batch-nodes=50 --no-baselines",
        "--epochs=20 --runs=2",
    ],
)
def test_a_resumed_command_ends_as_one_that_was_never_interrupted(command, options):
    expected, steps = command(f"{options} --save=whole.pt").out, command.steps
    cut = steps * 3 // 4 - 3 if "runs" in options else 25
    said = command(f"{options} --save=cut.pt", interrupt_at=cut).err
    assert "--resume goes on from cut.pt.resume" in said
    assert without_times(command(f"{options} --save=cut.pt --resume").out) == without_times(
        expected
    )
    assert steps - cut <= command.steps < steps - cut + 20
    states = (train.load_checkpoint(name).model.state_dict() for name in ("whole.pt", "cut.pt"))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert list(Path().glob("*.resume")) == []


def test_only_the_same_command_resumes(command):
    options = "--recipe=shallow --epochs=20 --save=model.pt --resume"
    assert "starting afresh" in command(options, interrupt_at=15).err
    state = Path("model.pt.resume").read_bytes()
    assert "expected --lr to be None" in command(f"{options} --lr=1", status=1).err
    arrays = dict(np.load("graph.npz"))
    np.savez("graph.npz", **arrays | {"node_labels": DATA.labels[::-1]})
    assert "expected the data's checksum to be" in command(options, status=1).err
    assert Path("model.pt.resume").read_bytes() == state
    Path("model.pt.resume").write_bytes(state[:200])
    assert "expected the state of a run, got a damaged" in command(options, status=1).err
    assert "--resume: expected the --save" in command("--resume", status=1).err
    assert "a file of its own" in command(f"{options} --predictions=model.pt.resume", status=1).err


def test_a_model_that_could_not_be_written_is_written_on_resuming(command, monkeypatch):
    def full(self, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    options = "--recipe=shallow --epochs=20 --save=model.pt --no-baselines --runs=3"
    with monkeypatch.context() as patch:
        patch.setattr(train.Checkpoint, "save", full)
        command(options, status=1)
    runs = json.loads(command(f"{options} --resume").out)["runs"]
    assert command.steps == 40  # The first run is written from its state.
    assert train.load_checkpoint("model.pt").run["val_score"] == max(r["val_score"] for r in runs)


def test_an_interrupt_spares_a_finished_model_and_a_fresh_start_spares_the_state(command):
    options = "--recipe=shallow --epochs=30 --save=model.pt --no-baselines --runs=2"
    first, second = json.loads(command(options, interrupt_at=55).out)["runs"]
    assert second["val_score"] > first["val_score"]
    assert train.load_checkpoint("model.pt").run["seed"] == 0
    state = Path("model.pt.resume").read_bytes()
    assert "state is now model.pt.resume.old" in command(options).err
    assert Path("model.pt.resume.old").read_bytes() == state


@contextlib.contextmanager
def two_processes(*arguments):
    """Runs the command under torchrun, on the loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    root = str(Path(train.__file__).parents[2])
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": root}
    Path("script.py").write_text(RECORDING)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    job = subprocess.Popen([*torchrun, "script.py", *arguments], env=os.environ | settings, **pipes)
    try:
        yield job
    finally:
        job.terminate()
        job.wait()


# It notes the first gradient and the count of steps, and writes its state at every validation.
# In the first attempt, process 1 stops at its 20th step and waits to be killed.
RECORDING = """
import os, pathlib, runpy, time, torch
from bifurdgl.train import journal
journal._SECONDS_BETWEEN_WRITES, seen, clip = 0, [], torch.nn.utils.clip_grad_norm_
def record(parameters, norm):
    seen.append(torch.cat([each.grad.flatten() for each in parameters]))
    torch.save((seen[0], len(seen)), f"steps{os.environ['RANK']}.pt")
    if len(seen) == 20 and os.environ["RANK"] == "1" and not os.path.exists("waiting"):
        pathlib.Path("waiting").write_text(str(os.getpid()))
        time.sleep(100)
    clip(parameters, norm)
torch.nn.utils.clip_grad_norm_ = record
runpy.run_module("bifurdgl", run_name="__main__")
"""


def test_two_processes_match_one_and_resume_after_a_kill(command, monkeypatch):
    options = "--recipe=relaxation --layers=4 --batch-nodes=50 --epochs=20 --no-baselines"
    arguments = ["train", *SMALL.split(), *options.split(), "--save=model.pt"]
    waiting, deadline = Path("waiting"), time.monotonic() + 120
    with two_processes(*arguments) as job:
        while not (waiting.exists() and waiting.read_text()):
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        workers = psutil.Process(job.pid).children()
        os.kill(int(waiting.read_text()), signal.SIGKILL)
        said = job.communicate(timeout=60)[1]
    assert job.returncode and len(workers) == 2 and not any(each.is_running() for each in workers)
    assert said.count("mapped the features") == 1
    assert "process 0: the same command with --resume goes on" in said

    alone = []
    monkeypatch.setattr(
        torch.nn.utils,
        "clip_grad_norm_",
        lambda parameters, _: alone.append(torch.cat([p.grad.flatten() for p in parameters])),
    )
    command(f"{options} --lr=1e-30 --epochs=1")  # so that every step starts from the same weights
    assert len(alone) == 4 and not torch.allclose(alone[0], alone[1], rtol=0.1)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(f"steps{rank}.pt")[0], (alone[0] + alone[1]) / 2)

    with two_processes(*arguments, "--resume") as job:
        printed, said = job.communicate(timeout=120)
    assert job.returncode == 0, said
    summary, dataset = json.loads(printed), datasets.load("graph.npz")
    assert torch.load("steps1.pt")[1] == 2 * (20 - 8)  # from the validation after epoch 8
    nodes = train.choose_split(dataset, "random", 0).test
    hits = train.load_checkpoint("model.pt").logits(dataset).argmax(1).numpy() == dataset.labels
    assert summary["test_score"] == hits[nodes].mean() > 0.5
