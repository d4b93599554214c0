"""Parsing the command line, and reporting errors."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import xbackend
from xbackend._base.errors import XBackendError

_COMMANDS = {
    "doctor": "doctor",
    "check": "check",
    "run": "run_command",
    "inspect": "inspect_file",
    "convert": "convert",
    "translate": "translate_command",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="xbackend", description=(xbackend.__doc__ or "").split("\n")[0]
    )
    parser.add_argument("--version", action="version", version=f"xbackend {xbackend.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in words[:1] if words[:1] and words[0] in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"xbackend._cli.{_COMMANDS[name]}")
        summary = (module.__doc__ or "").split("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(handler=module.run)
        module.add_arguments(command)
    args = parser.parse_args(words)
    try:
        code: int = args.handler(args)
        sys.stdout.flush()
    except XBackendError as error:
        print(f"xbackend: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code
