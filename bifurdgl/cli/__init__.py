"""The `bifurdgl` command.

Each subcommand is a module whose `add_parser(subparsers)` sets `run`, a function from the parsed
arguments to an exit status.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import analyze, info, predict, train


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="bifurdgl", description="Very deep graph networks on fused kernels."
    )
    parser.add_argument("--version", action="version", version=f"bifurdgl {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in (train, predict, analyze, info):
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        message = str(error) or type(error).__name__
        print(f"bifurdgl {arguments.command}: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"bifurdgl {arguments.command}: interrupted", file=sys.stderr)
        return 130
