"""The tutorial's code and commands run in order, and its models learn."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np

from bifurdgl.cli import main

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
SHORTER = ["--epochs=30", "--layers=4", "--hidden=32", "--race-budget=inf"]


def test_the_tutorial(dgl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S):
        if language == "python":
            exec(compile(code, PAGE.name, "exec"), names)
            continue
        _, *command = shlex.split(code)
        assert main(command + SHORTER * (command[0] == "train")) == 0
    predicted = [row["prediction"] for row in csv.DictReader(Path("away.csv").read_text().split())]
    clubs = np.array(["chess", "rowing"])[np.random.default_rng(1).integers(2, size=400)]
    assert np.mean(clubs == predicted) > 0.8
    assert names["accuracy"] > 0.8
    assert names["result"].test_score > 0.9
    assert names["guesses"] == [0, 1]
    assert names["link_auc"] > 0.6
