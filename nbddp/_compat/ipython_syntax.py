"""How IPython finds its own syntax in a cell."""

from __future__ import annotations

import re
import tokenize
from types import SimpleNamespace
from typing import Any

from .registry import Feature

SHELL_ASSIGNMENTS = Feature(
    "shell assignments",
    "`files = !ls` may be a syntax error in a %%ddp cell.",
    needs=[
        "IPython.core.inputtransformer2:TransformerManager.token_transformers",
        "IPython.core.inputtransformer2:SystemAssign.find",
    ],
)
PLAIN_CELLS = Feature(
    "plain cells",
    "A %%ddp cell takes a little longer to begin.",
    needs=[
        "IPython.core.inputtransformer2:TransformerManager.token_transformers",
        "IPython.core.inputtransformer2:TransformerManager.do_token_transforms",
    ],
)
LINE_NUMBERS = Feature(
    "line numbers after magics",
    "After a magic that goes on over several lines, errors may name an earlier line.",
    needs=["IPython.core.inputtransformer2:TransformerManager.do_one_token_transform"],
)
# A question mark, an escape at the start of a line, or the assignment of a magic's or a command's result.
_MAYBE_NOT_PYTHON = re.compile(r"\?|^[ \t\f]*[%!,;/]|=[\s\\]*[%!]", re.MULTILINE)


@LINE_NUMBERS.or_else(None)
def keep_line_numbers(manager: Any) -> None:
    """It joins the lines of a continued magic. Blank ones must take their place, since errors quote the cell's text."""
    stock = manager.do_one_token_transform

    def do_one_token_transform(lines: list[str]) -> tuple[bool, list[str]]:
        changed, new = stock(lines)
        after = next((at + 1 for at, (old, line) in enumerate(zip(lines, new, strict=False)) if old != line), len(new))
        return changed, [*new[:after], *["\n"] * (len(lines) - len(new)), *new[after:]]

    manager.do_one_token_transform = do_one_token_transform


@PLAIN_CELLS.or_else(None)
def skip_plain_cells(manager: Any) -> None:
    """Have this TransformerManager tokenize only cells that may have IPython's syntax, since that is slow."""
    stock, known = manager.do_token_transforms, list(manager.token_transformers)

    def do_token_transforms(lines: list[str]) -> Any:
        is_plain = manager.token_transformers == known and not _MAYBE_NOT_PYTHON.search("\n".join(lines))
        return lines if is_plain else stock(lines)

    manager.do_token_transforms = do_token_transforms


@SHELL_ASSIGNMENTS.or_else(None)
def accept_shell_assignments(manager: Any) -> None:
    """Have this TransformerManager understand `files = !ls`, whatever the version of Python."""
    stock = {each.__name__: each for each in manager.token_transformers}["SystemAssign"]

    # An IPython that is older than Python 3.12 expects `!` to be an error token, and it has since become an operator.
    def find(lines: list[list[tokenize.TokenInfo]]) -> Any:
        error = tokenize.ERRORTOKEN
        return stock.find([[t._replace(type=error) if t.string == "!" else t for t in line] for line in lines])

    manager.token_transformers.append(SimpleNamespace(find=find))
