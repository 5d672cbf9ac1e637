"""Files that a failed write leaves whole, and that run no code when they are read."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` once it is whole and on disk."""
    path = Path(path).resolve()
    scratch = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def write_contents(path: str | os.PathLike[str], format: str, version: int, **rest: Any) -> None:
    # Torch hides the cause of a failed write behind a message of its own.
    buffer = io.BytesIO()
    torch.save({"format": format, "version": version, **rest}, buffer)
    with atomic_path(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def read_contents(
    path: str | os.PathLike[str], format: str, newest: int, title: str
) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError(f"{path}: expected {title}, got a damaged or other file") from error
    if not isinstance(contents, dict) or contents.get("format") != format:
        raise ValueError(f"{path}: expected {title} from `bifurdgl train`, got another file")
    if (version := contents.get("version")) not in range(1, newest + 1):
        raise ValueError(f"{path}: expected format version 1 to {newest}, got {version}")
    return contents
