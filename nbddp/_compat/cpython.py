"""Private names of Python's own, for a rank's start."""

from __future__ import annotations

import multiprocessing

from .registry import Feature

SOCKET_FOLDER = Feature(
    "multiprocessing's temp folder",
    "A rank that is killed may leave an empty folder in the temp folder.",
    needs=["multiprocessing.process:BaseProcess._config"],
)


@SOCKET_FOLDER.or_else(None)
def set_multiprocessing_folder(folder: str) -> None:
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
