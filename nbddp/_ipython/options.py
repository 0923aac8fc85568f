"""Parse the magics' lines. Pure."""

from __future__ import annotations

import argparse
import functools
import re
import shlex
from collections.abc import Callable
from typing import Any, NoReturn

from .._controller.launch.host_options import HOST, parse_hosts, parse_launcher, parse_listen
from .._controller.launch.placement import Placement, parse_devices
from .._controller.output_order import MODES
from ..errors import OptionError

COMMANDS = (
    "start",
    "status",
    "push",
    "pull",
    "wait",
    "interrupt",
    "runs",
    "show",
    "doctor",
    "restart",
    "stop",
    "check",
)
START_OPTIONS = ("nprocs", "devices", "backend", "hosts", "launcher", "nnodes", "listen")
_LAUNCHER = re.compile(r"""--launcher(?:=|\s+)(?:'[^']*'|"[^"]*"|\\.|\S)+""")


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
        add_local_options(self)
        self.add_argument("--hosts")
        self.add_argument("--launcher")
        self.add_argument("--nnodes", type=int, metavar="M")
        self.add_argument("--listen")
        return self


def add_local_options(parser: argparse.ArgumentParser) -> None:
    """Those for ranks on this machine. `python -m nbddp check` has them too, and shows their help."""
    parser.add_argument("-n", dest="nprocs", type=int, metavar="N", help="ranks; default: one for each GPU, else 2")
    parser.add_argument("--devices", metavar="0,1|cpu", help="a GPU for each rank, within CUDA_VISIBLE_DEVICES")
    parser.add_argument("--backend", choices=("nccl", "gloo"), help="default: nccl if each rank has its own GPU")


def expand_around_placeholder(line: str, expand: Callable[[str], str]) -> str:
    """Keep IPython's expansion of variables away from the launcher's {host}."""
    shielded = _LAUNCHER.sub(lambda found: re.sub(r"\{\{host\}\}|\{host\}", "\0", found[0]), line)
    return expand(shielded).replace("\0", HOST)


@functools.cache
def _cell_parser() -> _Parser:
    """Building it would be a fifth of an empty cell's time."""
    parser = _Parser("%%ddp").with_start_options()
    parser.add_argument("-i", dest="inputs", nargs="+", action="extend", default=[])
    parser.add_argument("-o", dest="outputs", nargs="+", action="extend", default=[])
    parser.add_argument("--ranks", type=rank_list)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--output", choices=MODES, default="grouped")
    parser.add_argument("--name")
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--background", action="store_true")
    when.add_argument("--now", action="store_true")
    return parser


@functools.lru_cache(maxsize=16)
def parse_cell(line: str) -> argparse.Namespace:
    """The result is shared, and must not be changed."""
    options = _cell_parser().parse_args(_cell_parser().words(line))
    options.inputs, options.outputs = _names(options.inputs), _names(options.outputs)
    return options


def _line_parser(command: str) -> _Parser:
    parser = _Parser(f"%ddp {command}")
    if command in ("start", "restart"):
        parser.with_start_options()
    if command == "restart":
        parser.add_argument("--keep", action="store_true")
    if command == "check":
        add_local_options(parser)
    if command == "show":
        parser.add_argument("runs", nargs="*")
    if command in ("push", "pull"):
        parser.add_argument("names", nargs="+")
    if command == "pull":
        source = parser.add_mutually_exclusive_group()
        source.add_argument("--rank", type=int)
        source.add_argument("--all", action="store_true")
    return parser


def choices(command: str | None) -> dict[str, list[str] | None]:
    """The options of that command, or else of `%%ddp`: the values of each that can be listed, or None for a flag."""
    usage = " ".join((_line_parser(command) if command else _cell_parser()).format_usage().split())
    found = re.findall(r"(?<=[\[ ])(--?[a-z]+)(?: \{([^}]*)\}|( [^\s|\]]))?", usage)
    return {flag: listed.split(",") if listed else [] if value else None for flag, listed, value in found}


def parse_line(line: str) -> tuple[str, argparse.Namespace]:
    command, *words = _Parser("%ddp").words(line) or ["status"]
    if command not in COMMANDS:
        cell = " To run a cell, write %%ddp." if command.startswith("-") else ""
        raise OptionError(f"%ddp: {command!r} is none of {', '.join(COMMANDS)}.{cell} See `%ddp?`.")
    parser = _line_parser(command)
    options = parser.parse_intermixed_args(words)
    if "names" in options:
        options.names = _names(options.names) or parser.error("give at least one name")
    return command, options


def contradicts(given: dict[str, Any], started_with: dict[str, Any], placement: Placement) -> bool:
    """Whether these options ask for other ranks than the running ones."""
    each = placement.on_each_host
    asked = (given["nprocs"], parse_devices(given["devices"]), given["backend"], given["nnodes"])
    actual = (each.size, each.gpus, each.backend, len(placement.hosts))
    if any(wish not in (None, fact) for wish, fact in zip(asked, actual, strict=True)):
        return True
    for name, parse in (("hosts", parse_hosts), ("launcher", parse_launcher), ("listen", parse_listen)):
        is_moot = not (placement.hosts if name == "listen" else started_with["hosts"])
        if given[name] is not None and (is_moot or parse(given[name]) != parse(started_with[name])):
            return True
    return False


def for_restart(given: dict[str, Any], started_with: dict[str, Any]) -> dict[str, Any]:
    new = {name: value for name, value in given.items() if value is not None}
    kept = dict(started_with)
    # A list of GPUs and a count say the same thing, so a new one of either overrules the old other.
    if parse_devices(new.get("devices")):
        kept["nprocs"] = None
    elif "nprocs" in new and len(parse_devices(kept["devices"]) or ()) not in (0, new["nprocs"]):
        kept["devices"] = None
    # The same goes for the two ways of getting nodes.
    if "hosts" in new:
        kept["nnodes"] = None
    elif "nnodes" in new:
        kept["hosts"] = kept["launcher"] = None
    return kept | new


def as_line(chosen: dict[str, Any]) -> str:
    """The command that starts ranks with these options."""
    given = {"-n" if name == "nprocs" else f"--{name}": value for name, value in chosen.items() if value is not None}
    return f"`%ddp start {shlex.join(str(word) for pair in given.items() for word in pair)}`"


def rank_list(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def _names(words: list[str]) -> list[str]:
    return list(dict.fromkeys(name for word in words for name in word.split(",") if name))
