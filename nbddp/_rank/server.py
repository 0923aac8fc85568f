"""A rank's loop: the main thread does the jobs, and another reads the kernel's messages."""

from __future__ import annotations

import ast
import atexit
import builtins
import contextlib
import dataclasses
import getpass
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from .. import _log, distributed
from .._compat import registry
from .._data import cell_state
from .._fail_soft import fail_soft
from .._introspect import assignments, cell_sources, notebook, user_modules
from .._monitor import current
from .._process import crashes
from .._protocol import messages as m
from .._protocol.channel import Channel
from .._serialization import classes, receivers, results
from .._serialization.environment import kernel_state
from .._step_hooks import step_hooks
from ..errors import NbddpError, SendError
from . import background, failures, gpu
from .collectives.position import PositionTracker
from .collectives.process_groups import ProcessGroups
from .descriptor_reserve import DescriptorReserve
from .output import Capture, hushed
from .recovery import spoiled
from .recovery.abort import Releaser
from .recovery.queued_steps import QueuedSteps
from .recovery.recover import Recovery
from .recovery.replicas import Replicas
from .reporting import Reporter
from .step_boundaries import StepBoundaries
from .variables import Variables


class _bookkeeping(fail_soft):
    """Between jobs no code of the user's is running to take an exception, so this lets none at all through."""

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if error is not None:
            with contextlib.suppress(BaseException):  # A signal's handler raised it.
                super().__exit__(kind, error, frames)
        return True


class Server:
    def __init__(self, spec: m.RankSpec, channel: Channel, shell: Any) -> None:
        self._rank, self._channel, self._shell = spec.rank, channel, shell
        self._pid = os.getpid()
        self._kernel = receivers.Elsewhere() if spec.is_remote else receivers.Reach()
        self._requests: queue.SimpleQueue[m.Request | None] = queue.SimpleQueue()
        _log.forward = lambda *line: self._send(m.Log(*line))
        self._capture = Capture(spec, self._send)
        self._variables = Variables()
        self._groups = ProcessGroups()
        self._positions = PositionTracker(self._groups)
        self._replicas = Replicas()
        self._steps = QueuedSteps()
        hooks = step_hooks()
        self._boundaries = current.boundaries = StepBoundaries(hooks.catch_up, self._send)
        self._releaser = Releaser(self._groups, self._steps, self._replicas, self._send)
        self._interrupter = self._releaser.interrupter
        self._reporter = Reporter(spec, self._capture, self._groups, self._replicas, self._send)
        self._recovery = Recovery(self._groups, self._replicas, self._reporter.mend)
        # New groups take a few each, and rank 0's store takes one for each rank.
        self._reserve = DescriptorReserve(24 + 2 * distributed.world_size())
        hooks.on_update += [self._steps.begin_step, self._replicas.begin_step]
        hooks.on_end += [self._steps.end_step, self._replicas.end_step, self._boundaries.end_step]
        if distributed.device().type == "cuda":
            gpu.wait_before_saving(self._releaser.prepare_save)
        # The last request in which this rank's code raised an error of its own.
        self._raised_in = 0
        self._contested: frozenset[str] = frozenset()
        self._marker = assignments.Marker(lambda: self._contested)
        builtins.input = getpass.getpass = _refusal("input()", "Ask in an ordinary cell, and use the answer here.")
        sys.breakpointhook = _refusal("breakpoint()", "To debug, run the cell without its %%ddp line.")
        if shell:
            shell.on_output, shell.on_statement = self._capture.publish, self._reporter.note_statement
            shell.after_command = self._interrupter.raise_if_aborted
            shell.ast_transformers.append(self._marker)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, name="nbddp-listen", daemon=True).start()
        self._reporter.start()
        while True:
            with _bookkeeping("finish a request"):
                if not self._handle(self._requests.get()):
                    break
        try:
            # As at a script's end: files that were left open are flushed, and loggers finish.
            atexit._run_exitfuncs()
            notebook.namespace().clear()
        finally:
            os._exit(0)

    def _handle(self, request: m.Request | None) -> bool:
        """Returns whether to go on. Whatever fails in here, the kernel gets its Done."""
        if request is None:
            return False
        serial, job = request.serial, request.job
        if isinstance(job, m.Settle):
            self._variables.settle(job.keep)
            return True
        runs_code = isinstance(job, m.Execute | m.Call)
        done: dict[str, Any] = {"assigned": {}}
        try:
            self._before_job(request, runs_code)
            noting = contextlib.ExitStack()
            with _bookkeeping("note which variables were assigned"):
                if runs_code:
                    noting.enter_context(self._variables.noting_assignments(done["assigned"]))
            done |= _attempt(
                lambda: self._interrupter.run(serial, lambda: self._do(job)),
                lambda error: self._after_raise(serial, error),
            )
            if os.getpid() != self._pid:
                os._exit("failure" in done)  # The user's own os.fork() ran off the end of the cell.
            self._reserve.release_if_needed()
            with _bookkeeping("note which variables were assigned"):
                noting.close()
            self._after_job(serial, runs_code, done)
        finally:
            with _bookkeeping("finish a request"):
                self._interrupter.finish()
            self._send_done(serial, done)
        return True

    def _before_job(self, request: m.Request, runs_code: bool) -> None:
        with _bookkeeping("prepare to stop a request"):
            self._releaser.begin()
            self._steps.begin()
            self._boundaries.begin(request.serial)
        if runs_code:
            with _bookkeeping("prepare a cell"):
                classes.set_scope(f"{os.environ.get('TORCHELASTIC_RUN_ID')}:{request.serial}")
                cell_state.enter(getattr(request.job, "cell", None))
                crashes.mark()
            with _bookkeeping("look at the wrapped models"):
                self._replicas.begin(request.serial)
        with _bookkeeping("start watching a cell"):
            self._reporter.begin(runs_code)
        if runs_code:
            self._reserve.fill()

    def _after_raise(self, serial: int, error: BaseException | None) -> None:
        """The GPU may be far behind, and in a collective that only the kernel can tell to be stuck."""
        self._reserve.release()
        with _bookkeeping("wait for the GPU"):
            if not self._releaser.is_settled() and os.getpid() == self._pid:
                if error is not None:
                    self._send(m.Failed(serial, _described(error, failures.outline)))
                self._interrupter.hold(self._releaser.is_settled)
        with _bookkeeping("drop the state of an unfinished optimizer step"):
            self._steps.drop_partial_state()

    def _after_job(self, serial: int, runs_code: bool, done: dict[str, Any]) -> None:
        """Adds to `done`, which has the fields of the Done."""
        failure = done.get("failure")
        if failure and failure.kind == "own" and runs_code:
            self._raised_in = serial
        is_lost = bool(failure) and gpu.is_lost()
        done["damage"] = dataclasses.replace(self._releaser.damage, device_lost=is_lost)
        done["boundary"] = self._boundaries.stopped_at
        if not is_lost:
            step_hooks().catch_up()
        with _bookkeeping("send the last of the output"):
            self._reporter.pause()
            self._capture.finish()
        if runs_code:
            with _bookkeeping("report on the cell's training"):
                self._reporter.conclude(failed=failure is not None)
            with _bookkeeping("reset the process group's timeout"):
                self._groups.end_cell()
            with _bookkeeping("let go of deleted variables"):
                self._variables.tidy()
            with _bookkeeping("list the modules of yours that were imported"):
                done["modules"] = user_modules.imported_files()
        with _bookkeeping("count the collectives"):
            # What a collective's timeout ended is still on record.
            done["collectives"] = {} if is_lost else self._positions.collectives(self._groups.timed_out() or None)
        with _bookkeeping("list the spoiled variables"):
            done["damage"] = dataclasses.replace(self._releaser.damage, device_lost=is_lost, spoiled=spoiled.names())
        with _bookkeeping("report the loaders' epochs"):
            done["epochs"] = cell_state.take_reports()

    def _do(self, job: m.Job) -> object:
        match job:
            case m.Join():
                registry.probe_all()
                with hushed():
                    return self._groups.join(job.store_port, job.backend)
            case m.Follow():
                kernel_state.follow(job.changes, self._rank)
            case m.Inspect():
                return self._variables.inspect(job)
            case m.Deliver():
                return self._variables.deliver(job)
            case m.Fetch():
                return self._fetch(job)
            case m.Execute():
                self._execute(job)
            case m.Call():
                return self._call(job)
            case m.Recover():
                self._reserve.release()
                return self._recovery.run(job, raised=self._raised_in == job.failed)
        return None

    def _fetch(self, job: m.Fetch) -> m.Fetched:
        for name in job.names if job.carry else ():
            spoiled.refuse(notebook.lookup(name), f"`{name}`")
        try:
            with receivers.towards(self._kernel):
                return self._variables.fetch(job)
        except SendError:
            if not gpu.is_lost():
                raise
        raise SendError(
            f"Rank {self._rank}'s GPU is beyond use since a CUDA error, and some of what you asked for is on it. "
            "Pull it from another rank with `--rank`."
        )

    def _execute(self, job: m.Execute) -> None:
        cell_sources.install(job.source)
        self._contested = job.contested
        if self._shell:
            self._shell.execute(job)
        else:
            tree = self._marker.visit(ast.parse(job.code, job.source.filename))
            exec(compile(tree, job.source.filename, "exec", dont_inherit=True), notebook.namespace())
        gpu.wait()

    def _call(self, job: m.Call) -> object:
        call, self._variables.call = self._variables.call, None
        try:
            result = call["fn"](*call["args"], **call["kwargs"])
        finally:
            if self._shell:
                self._shell.events.trigger("post_execute")  # Shows the figures.
        gpu.wait()
        with receivers.towards(self._kernel):
            found = results.serialize_result(result, "result", job.shared_names)
            return results.pack_result(found, job.shared_names)[0]

    def _listen(self) -> None:
        try:
            while True:
                self._on_message(self._channel.receive())
        except EOFError:
            pass
        except BaseException:
            # A rank that lived on without this thread would keep every later cell waiting.
            traceback.print_exc()
        os._exit(1)

    def _on_message(self, message: object) -> None:
        with _bookkeeping("act on a message from the kernel"):
            match message:
                case m.Request(serial, job, aside=True):
                    background.start("aside", lambda: self._send_done(serial, _attempt(lambda: self._do(job))))
                case m.Request():
                    self._requests.put(message)
                case m.Pause():
                    self._boundaries.pause(message)
                case m.Preserve() | m.Release():
                    self._releaser.receive(message)
                case m.Abort(serial, delay):
                    self._boundaries.cancel(serial)
                    self._interrupter.abort(serial, delay)
                case m.Where(poll):
                    self._send(self._position(poll))
                case m.Stop():
                    self._requests.put(None)

    def _position(self, poll: int) -> m.Position:
        try:
            return self._positions.position(poll, self._interrupter.phase, self._interrupter.is_shielded())
        except Exception:
            # It looks into frames and objects that the main thread is changing. The next poll will do.
            return m.Position(poll)

    def _send_done(self, serial: int, fields: dict[str, Any]) -> None:
        try:
            self._send(m.Done(serial, **fields))
        except Exception as error:  # It cannot be pickled.
            self._send(m.Done(serial, failure=_described(error, failures.outline)))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The listening thread sees that the kernel has gone.
            self._channel.send(message)


def _attempt(
    job: Callable[[], object], on_raise: Callable[[BaseException | None], None] = lambda error: None
) -> dict[str, Any]:
    """Fields of a Done: the job's value, or its failure, or that it ended with a successful `sys.exit`."""
    try:
        return {"value": job()}
    except BaseException as error:
        when, exited = time.time(), False
        with _bookkeeping("read an exit code"):
            # Scripts end with sys.exit(main()). If others still need this rank, that shows as a deadlock.
            exited = isinstance(error, SystemExit) and not error.code and error.__context__ is None
        on_raise(None if exited else error)
        return {"exited": True} if exited else {"failure": _described(error, lambda e: failures.describe(e, when))}


def _described(error: BaseException, describe: Callable[[BaseException], m.Failure]) -> m.Failure:
    with _bookkeeping("describe an error"):
        return describe(error)
    return m.Failure(type(error).__name__, "", time.time(), "own", None, None)


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NbddpError(f"{what} cannot be used in a rank, which has no keyboard. {advice}")

    return refuse
