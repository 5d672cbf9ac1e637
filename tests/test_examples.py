"""Every example runs and learns, and two processes get the gradients that one does."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import bifurdgl

EXAMPLES = Path(__file__).parents[1] / "examples"
APART = {"communities.py", "distdgl.py", "distributed.py", "shortest_paths.py"}
SCRIPTS = {path.name for path in EXAMPLES.glob("*.py")} - APART
needs_gloo = pytest.mark.skipif(
    sys.platform != "linux" or not dist.is_available(), reason="needs gloo on Linux's loopback"
)


def accuracy(output):
    return float(output.rpartition("test accuracy")[2])


def torchrun(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", script, *arguments]
    paths = os.pathsep.join(map(str, [EXAMPLES, Path(bifurdgl.__file__).parents[1]]))
    settings = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_an_example_learns(dgl, script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert accuracy(capsys.readouterr().out) > 0.8


def test_shortest_paths_are_learned(dgl, tmp_path, monkeypatch, capsys):
    nodes, forward = 6, [(i, i + 1) for i in range(5)]
    distances = np.abs(np.arange(nodes) - np.arange(nodes)[:, None]).ravel()  # from each source
    arrays = {"num_nodes": [nodes] * nodes, "num_edges": [10] * nodes, "sssp": distances}
    arrays["edges"] = (forward + [pair[::-1] for pair in forward]) * nodes
    arrays["x"] = (distances == 0)[:, None]
    parts = {f"{part}_{key}": arrays[key] for part in ("train", "val", "test") for key in arrays}
    np.savez(tmp_path / "paths.npz", **parts)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "paths.npz"), "--epochs=100"])
    runpy.run_path(str(EXAMPLES / "shortest_paths.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < np.log10(distances.var()) - 0.5


def gradients(ranks, wrap=lambda model: model):
    """Of the example's model, for the mean loss over these ranks' batches."""
    import dgl
    from distributed import Model, batch_loss, community_graph

    torch.manual_seed(0)
    graph, model = community_graph(), Model(16, 4)
    wrapped, sampler = wrap(model), dgl.dataloading.ShaDowKHopSampler([-1])
    for rank in ranks:
        seeds = torch.arange(rank, graph.num_nodes(), 25)
        (batch_loss(wrapped, sampler.sample(graph, seeds)[2], len(seeds)) / len(ranks)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@needs_gloo
def test_two_processes_learn_and_match_one(dgl, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    assert accuracy(torchrun(__file__, tmp_path)) > 0.8
    for rank in range(2):
        shared = torch.load(tmp_path / str(rank), weights_only=True)
        torch.testing.assert_close(shared, gradients([0, 1]))
        assert not torch.allclose(shared, gradients([rank]), atol=1e-3)


@needs_gloo
def test_drop_ins_learn_from_distdgls_sampler(dgl):
    # DistDGL listens on every interface while it picks a port, so give it none but loopback.
    private = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a private network, from unshare and ip")
    done = subprocess.run(
        [*private, sys.executable, EXAMPLES / "distdgl.py"],
        env=os.environ | {"PYTHONPATH": str(Path(bifurdgl.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"test accuracy (\d\.\d{3})", done.stdout)[1]) > 0.8
    remote = [int(count) for count in re.findall(r"(\d+) nodes of another partition", done.stdout)]
    assert len(remote) == 2 and min(remote) > 0


if __name__ == "__main__":
    # One of the two processes. It runs the example, and saves gradients before the group ends.
    destroy = dist.destroy_process_group

    def save_and_destroy():
        averaged = gradients([dist.get_rank()], torch.nn.parallel.DistributedDataParallel)
        torch.save(averaged, Path(sys.argv[1], str(dist.get_rank())))
        destroy()

    dist.destroy_process_group = save_and_destroy
    runpy.run_path(str(EXAMPLES / "distributed.py"), run_name="__main__")
