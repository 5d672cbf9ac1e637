"""Matrix Market and DGL files. Their libraries can crash on a damaged one, so they run apart."""

from __future__ import annotations

import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

import numpy as np

from . import checks, convert, npz
from .dataset import Contents, DatasetError


def read_matrix_market(file: IO[bytes]) -> Contents:
    """A row is a source, and nodes keep their names, which start at 1."""
    banner, _, body = file.read().lstrip(b"\xef\xbb\xbf \r\n").partition(b"\n")
    body = re.sub(rb"(?m)^\s*%.*\n?", b"", body) if b"%" in body else body
    # SciPy reads a number up to the first character that does not fit, and drops the rest.
    if stray := body.translate(None, b"0123456789+-.eE \t\r\n"):
        raise DatasetError(
            f"expected only numbers such as 1234.5, got {stray[:1].decode('latin-1')!r}"
        )
    # Network Repository writes one % in the banner, and fractions under the word "integer".
    words = re.sub(rb"\S*integer", b"real", banner.lower().partition(b"market")[2])
    contents = _convert("Matrix Market", b"%%MatrixMarket" + words + b"\n" + body.strip() + b"\n")
    checks.check_size(contents.num_nodes, len(contents.sources))
    contents.node_names = np.arange(1, contents.num_nodes + 1)
    return contents


def read_dgl(file: IO[bytes]) -> Contents:
    if importlib.util.find_spec("dgl") is None:
        raise DatasetError("expected DGL to be installed to read its files; pip install dgl")
    return _convert("DGL", file.read())


def _convert(kind: str, data: bytes) -> Contents:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "graph"), Path(folder, "graph.npz")
        source.write_bytes(data)
        command = [sys.executable, convert.__file__, kind, str(source), str(result)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            cause = last_line if done.returncode == 1 else "it is truncated or damaged"
            raise DatasetError(f"cannot read this {kind} file: {cause}")
        with result.open("rb") as file:
            return npz.read(file)
