"""What `%load_ext nbddp` and `%unload_ext nbddp` do."""

from __future__ import annotations

from typing import Any

from .. import _settings
from .._controller import open_groups, view
from .._controller.launch import fork_client
from .._monitor.in_process import LocalMonitor
from .._multiprocessing import destination, pickling
from .._process import temp_folders
from .._serialization import frameworks
from .._serialization.environment import module_settings, seeds
from . import error_display
from .activity import Activity
from .completion import Completion
from .dashboard.cell_recorder import CellRecorder
from .dashboard.notebook_view import NotebookView
from .magics import DdpMagics
from .rank_names import RankNames

_loaded: dict[Any, tuple[DdpMagics, Activity, LocalMonitor, CellRecorder]] = {}
_completions: dict[Any, Completion] = {}


def load_ipython_extension(shell: Any) -> None:
    """Register the magics, call `enable()`, and warm the fork server in the background."""
    if shell in _loaded:
        return
    if _settings.prewarm() and _settings.start_method() == "template":
        fork_client.warm()
    local = LocalMonitor(lambda: view.factory(), in_kernel=True)
    recorder = CellRecorder(shell, local)
    activity = Activity(shell, recorder.end_cell)
    magics = DdpMagics(shell, activity)
    shell.register_magics(magics)
    _loaded[shell] = magics, activity, local, recorder
    pickling.enable()
    seeds.watch()
    module_settings.listen()
    frameworks.install(in_rank=False)
    local.install()
    names = RankNames(lambda: magics.group)
    error_display.install(names.where_is)
    if hasattr(shell, "kernel"):
        view.factory = NotebookView
        _completions[shell] = Completion(shell.kernel, names.look_up)


def unload_ipython_extension(shell: Any) -> None:
    """Stop the ranks, and undo all that loading did."""
    if shell not in _loaded:
        return
    magics, activity, local, recorder = _loaded.pop(shell)
    local.uninstall()
    error_display.uninstall()
    if completion := _completions.pop(shell, None):
        completion.close()
    activity.close()
    recorder.close()
    for kind in ("line", "cell"):
        shell.magics_manager.magics[kind].pop("ddp", None)
    shell.magics_manager.registry.pop(type(magics).__name__, None)
    open_groups.close_all()
    view.factory = view.View
    pickling.disable()
    seeds.stop_watching()
    module_settings.stop_listening()
    frameworks.uninstall()
    fork_client.retire()
    # A child that is still starting has yet to load its modules.
    if not destination.has_children():
        temp_folders.release()
