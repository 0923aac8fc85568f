"""`python -m nbddp check` tests this machine, and `python -m nbddp join TICKET` makes it a node of a group."""

import argparse
import signal
import sys

from ._ipython.options import add_local_options
from .errors import NbddpError, OptionError


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m nbddp", description="Multi-process PyTorch in a notebook.")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="test this machine, and exit with 1 on a failure", allow_abbrev=False)
    add_local_options(check)
    join = commands.add_parser("join", help="join the ranks of a notebook")
    join.add_argument("ticket", help="the file that `%%ddp start --nnodes` names, or - for standard input")
    given = parser.parse_args()
    if given.command == "join":
        from ._agent.join import main

        main(given.ticket)
        return
    from ._check import watchdog

    try:
        sys.exit(0 if watchdog.check(given.nprocs, given.devices, given.backend, in_notebook=False) else 1)
    except OptionError as error:
        check.error(str(error).replace("this kernel", "torch"))
    except NbddpError as error:
        sys.exit(f"nbddp: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    _main()
