"""Opens a file, whether it is plain, compressed or the one data file of an archive."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .dataset import DatasetError

PACKED = (".gz", ".bz2", ".xz", ".zip", ".tgz")
_OPENERS: Any = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_UNREAD = {
    rb"PAR1|ARROW1": "a Parquet or Arrow file",
    rb"\x28\xb5\x2f\xfd": "Zstandard compression",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x93NUMPY": "a single NumPy array",
    rb"(?s)PK.*(\[Content_Types\]|docProps/|_rels/|xl/|mimetype)|\xd0\xcf\x11\xe0": "a spreadsheet",
    rb"(?i)\s*(<\?xml|<graphml|<gexf|<!doctype|<html|[\[{]\s*[\[{\"]|graph\s*\[|\*vertices)": (
        "XML, JSON, GML or Pajek text"
    ),
    rb"nodedef>|(strict )?(di)?graph( .*)?\s*\{\s*\n|(c\b.*\n)*p [a-z]+ \d+ \d+\s": (
        "GDF, DOT or DIMACS text"
    ),
    rb"#.*\n# GMT ": "networkx's adjacency list, not its edge list",
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
# KONECT and Network Repository pack such files beside the graph.
_BESIDE_DATA = re.compile(r"(?i)(^|/)(readme|meta\.|ent\.|rel\.|\.|__macosx)")


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], bytes]]:
    """The data as a stream, and its first bytes."""
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            for magic, opener in _OPENERS.items():
                if re.match(magic, _start(file)):
                    file = stack.enter_context(opener(file))
            for magic, kind in _UNREAD.items():
                if re.match(magic, _start(file)):
                    raise DatasetError(f"expected a format that is read, got {kind}; export CSV")
            if _start(file)[257:262] == b"ustar":
                tar = stack.enter_context(tarfile.open(fileobj=file, mode="r:"))
                file = tar.extractfile(_only_member([m.name for m in tar if m.isfile()]))
            elif _start(file).startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                names = [name for name in archive.namelist() if not name.endswith("/")]
                if not any(name.endswith(".npy") for name in names):
                    file = stack.enter_context(archive.open(_only_member(names)))
            yield file, _start(file)
    except UnicodeDecodeError as error:
        raise DatasetError(f"expected UTF-8 text ({error}); save it as UTF-8") from error
    except (*_DAMAGE, RuntimeError) as error:  # The last is zipfile's word for a password.
        raise DatasetError(f"truncated or damaged archive ({error})") from error


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(512)
    file.seek(0)
    return start


def _only_member(names: list[str]) -> str:
    data = [name for name in names if not _BESIDE_DATA.search(name.removeprefix("./"))]
    if len(data) != 1:
        raise DatasetError(f"expected one data file in the archive, got {names[:20]}; unpack it")
    return data[0]
