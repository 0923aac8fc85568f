"""A rank's loop: the main thread does the jobs, one thread listens, and one reports while users' code runs."""

from __future__ import annotations

import ast
import atexit
import builtins
import contextlib
import ctypes
import getpass
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

import torch

from .._errors import NbddpError
from .._host import deaths
from .._loader import cells
from .._ship import ambient, assignments, classes, notebook, returning, sources, usermodules
from .._watch.loaders import LoaderWatch
from .._wire import messages as m
from .._wire.channel import Channel
from . import failures, frames
from .interrupts import Interrupter
from .output import Capture, hushed
from .process_groups import ProcessGroups
from .replicas import Replicas
from .variables import Variables
from .whereabouts import Whereabouts

_REPORT_SECONDS = 0.05
_REPORTS_PER_PROGRESS = 4
_LINE_BYTES = 1024


class Server:
    def __init__(self, birth: m.Birth, channel: Channel, shell: Any) -> None:
        self._rank, self._channel, self._shell = birth.rank, channel, shell
        self._pid = os.getpid()
        self._requests: queue.SimpleQueue[m.Request | None] = queue.SimpleQueue()
        self._capture = Capture(birth, self._send)
        self._variables = Variables()
        self._groups = ProcessGroups()
        self._whereabouts = Whereabouts(self._groups)
        self._replicas = Replicas()
        self._interrupter = Interrupter(self._whereabouts.is_waiting, self._release)
        self._loaders = LoaderWatch(self._send_progress)
        self._busy = threading.Event()
        self._progress_lock = threading.RLock()
        self._line_file = open(birth.file("line"), "wb", buffering=0)  # noqa: SIM115 (open for life)
        self._raised_in = 0
        self._contested: frozenset[str] = frozenset()
        self._marker = assignments.Marker(lambda: self._contested)
        builtins.input = getpass.getpass = _refusal("input()", "Ask in an ordinary cell, and use the answer here.")
        sys.breakpointhook = _refusal("breakpoint()", "To debug, run the cell without its %%ddp line.")
        if shell:
            shell.on_output, shell.on_statement = self._capture.publish, self._note_statement
            shell.after_command = self._interrupter.raise_if_aborted
            shell.ast_transformers.append(self._marker)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, name="nbddp-listen", daemon=True).start()
        threading.Thread(target=self._report, name="nbddp-report", daemon=True).start()
        while request := self._requests.get():
            self._handle(request)
            del request
        try:
            # As at a script's end: files that were left open are flushed, and loggers finish.
            atexit._run_exitfuncs()
            notebook.namespace().clear()
        finally:
            os._exit(0)

    def _handle(self, request: m.Request) -> None:
        job = request.job
        if isinstance(job, m.Settle):
            self._variables.settle(job.keep)
            return
        runs_code = isinstance(job, m.Execute | m.Call)
        assigned: dict[str, bool] = {}
        if runs_code:
            classes.set_scope(f"{os.environ.get('TORCHELASTIC_RUN_ID')}:{request.serial}")
            cells.enter(getattr(job, "cell", None))
            deaths.mark()
            self._loaders.reset()
            self._replicas.begin(request.serial)
        self._write_line("")
        self._busy.set()
        with self._variables.noting_assignments(assigned) if runs_code else contextlib.nullcontext():
            value, failure, exited = _attempt(lambda: self._interrupter.run(request.serial, lambda: self._do(job)))
        if os.getpid() != self._pid:
            os._exit(bool(failure))  # The user's own os.fork() ran off the end of the cell.
        if failure and failure.kind == "own":
            self._raised_in = request.serial
        self._busy.clear()
        self._interrupter.finish(request.serial)
        self._capture.finish()
        if runs_code:
            self._send_progress(last=True)
            self._groups.end_cell()
            self._variables.tidy()
        modules = usermodules.imported_files() if runs_code else {}
        traffic = self._whereabouts.traffic()
        self._send(m.Done(request.serial, value, failure, assigned, traffic, modules, exited, cells.take_reports()))

    def _do(self, job: m.Job) -> object:
        match job:
            case m.Join():
                with hushed():
                    self._groups.join(job.store_port, job.backend)
            case m.Follow():
                ambient.follow(job.changes, self._rank)
            case m.Inspect():
                return self._variables.inspect(job)
            case m.Deliver():
                return self._variables.deliver(job)
            case m.Fetch():
                return self._variables.fetch(job)
            case m.Execute():
                self._execute(job)
            case m.Call():
                return self._call(job)
            case m.Recover():
                return self._recover(job)
        return None

    def _execute(self, job: m.Execute) -> None:
        sources.install(job.source)
        self._contested = job.contested
        if self._shell:
            self._shell.execute(job)
        else:
            tree = self._marker.visit(ast.parse(job.code, job.source.filename))
            exec(compile(tree, job.source.filename, "exec", dont_inherit=True), notebook.namespace())
        _wait_for_gpu()

    def _call(self, job: m.Call) -> object:
        call, self._variables.call = self._variables.call, None
        try:
            result = call["fn"](*call["args"], **call["kwargs"])
        finally:
            if self._shell:
                self._shell.events.trigger("post_execute")  # Shows the figures.
        _wait_for_gpu()
        found = returning.survey_returning(result, "result", job.shared_names)
        return returning.pack_returning(found, job.shared_names)[0]

    def _recover(self, job: m.Recover) -> list[str]:
        self._replicas.before_abort()
        with hushed():
            new_groups = self._groups.rebuild(job.generation)
        lines = self._replicas.mend(job, new_groups, raised=self._raised_in == job.failed)
        self._groups.drop_retired()
        self._loaders.mend()
        _wait_for_gpu()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        # The old groups' threads and buckets leave holes in glibc's heaps, which would add up over many faults.
        with contextlib.suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
        return lines

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):  # After a fatal CUDA error.
            self._replicas.before_abort()
        self._groups.release()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                match self._channel.receive():
                    case m.Request(aside=True) as request:
                        threading.Thread(target=self._handle_aside, args=(request,), daemon=True).start()
                    case m.Request() as request:
                        self._requests.put(request)
                    case m.Abort(serial, delay):
                        self._interrupter.abort(serial, delay)
                    case m.Where(poll):
                        self._send(self._whereabouts.position(poll, self._interrupter.is_shielded()))
                    case m.Stop():
                        self._requests.put(None)
        os._exit(1)

    def _handle_aside(self, request: m.Request) -> None:
        value, failure, _ = _attempt(lambda: self._do(request.job))
        self._send(m.Done(request.serial, value, failure))

    def _report(self) -> None:
        while True:
            self._busy.wait()
            for _ in range(_REPORTS_PER_PROGRESS):
                time.sleep(_REPORT_SECONDS)
                if self._busy.is_set():
                    self._capture.drain()
                    if line := frames.users_line(frames.main_frame()):
                        self._write_line(line)
            if self._busy.is_set():
                self._send_progress()

    def _send_progress(self, last: bool = False) -> None:
        """After the `last`, none may follow, or a pull or a recovery would show the cell's bars again."""
        if os.getpid() != self._pid:
            return
        with self._progress_lock:
            if loaders := self._loaders.snapshot():
                self._capture.drain()
                self._send(m.Progress(loaders))
            if last:
                self._loaders.reset()

    def _note_statement(self, code: CodeType) -> None:
        first = next((line for _, _, line in code.co_lines() if line), 0)
        self._write_line(sources.line_in_words(code.co_filename, first))

    def _write_line(self, line: str) -> None:
        """A rank that is killed cannot say where it was, so it keeps that written down."""
        with contextlib.suppress(OSError):
            self._line_file.seek(0)
            self._line_file.write(line.encode()[:_LINE_BYTES].ljust(_LINE_BYTES))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The listening thread sees that the kernel has gone.
            self._channel.send(message)


def _attempt(job: Callable[[], object]) -> tuple[object, m.Failure | None, bool]:
    """The job's value or its failure, and whether it ended with a successful `sys.exit`."""
    try:
        return job(), None, False
    except BaseException as error:
        # Scripts end with sys.exit(main()). If others still need this rank, that shows as a deadlock.
        if isinstance(error, SystemExit) and not error.code and error.__context__ is None:
            return None, None, True
        return None, failures.describe(error), False


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NbddpError(f"{what} cannot be used in a rank, which has no keyboard. {advice}")

    return refuse
