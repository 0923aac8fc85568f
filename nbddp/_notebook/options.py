"""Parse the magics' lines. Pure."""

from __future__ import annotations

import argparse
import shlex
from typing import NoReturn

from .._errors import OptionError
from .._group.transcript import MODES

COMMANDS = ("start", "status", "push", "pull", "doctor", "restart", "stop")


class _Parser(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(prog=magic, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{self.prog}: {message}. See `{self.prog.split()[0]}?`.")

    def words(self, line: str) -> list[str]:
        try:
            return shlex.split(line, comments=True)
        except ValueError as error:
            self.error(str(error).lower())

    def with_start_options(self) -> _Parser:
        self.add_argument("-n", dest="nprocs", type=int, metavar="N")
        self.add_argument("--devices")
        self.add_argument("--backend", choices=("nccl", "gloo"))
        return self


def parse_cell(line: str) -> argparse.Namespace:
    parser = _Parser("%%ddp").with_start_options()
    parser.add_argument("-i", dest="inputs", nargs="+", action="extend", default=[])
    parser.add_argument("-o", dest="outputs", nargs="+", action="extend", default=[])
    parser.add_argument("--ranks", type=rank_list)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--output", choices=MODES, default="grouped")
    options = parser.parse_args(parser.words(line))
    options.inputs, options.outputs = _names(options.inputs), _names(options.outputs)
    return options


def parse_line(line: str) -> tuple[str, argparse.Namespace]:
    command, *words = _Parser("%ddp").words(line) or ["status"]
    if command not in COMMANDS:
        cell = " To run a cell, write %%ddp." if command.startswith("-") else ""
        raise OptionError(f"%ddp: {command!r} is none of {', '.join(COMMANDS)}.{cell} See `%ddp?`.")
    parser = _Parser(f"%ddp {command}")
    if command in ("start", "restart"):
        parser.with_start_options()
    if command in ("push", "pull"):
        parser.add_argument("names", nargs="+")
    if command == "pull":
        source = parser.add_mutually_exclusive_group()
        source.add_argument("--rank", type=int)
        source.add_argument("--all", action="store_true")
    options = parser.parse_intermixed_args(words)
    if "names" in options and not (names := _names(options.names)):
        parser.error("give at least one name")
    if "names" in options:
        options.names = names
    return command, options


def rank_list(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def _names(words: list[str]) -> list[str]:
    return list(dict.fromkeys(name for word in words for name in word.split(",") if name))
