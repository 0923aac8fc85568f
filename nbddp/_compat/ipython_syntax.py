"""Make an old IPython's syntax work on a new Python."""

from __future__ import annotations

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


@SHELL_ASSIGNMENTS.or_else(None)
def accept_shell_assignments(manager: Any) -> None:
    """Have this TransformerManager understand `files = !ls`, whatever the version of Python."""
    stock = {each.__name__: each for each in manager.token_transformers}["SystemAssign"]

    # An IPython that is older than Python 3.12 expects `!` to be an error token, and it has since become an operator.
    def find(lines: list[list[tokenize.TokenInfo]]) -> Any:
        error = tokenize.ERRORTOKEN
        return stock.find([[t._replace(type=error) if t.string == "!" else t for t in line] for line in lines])

    manager.token_transformers.append(SimpleNamespace(find=find))
