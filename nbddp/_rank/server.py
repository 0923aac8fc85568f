"""A rank's loop: the main thread does the jobs, and another listens."""

from __future__ import annotations

import ast
import atexit
import builtins
import contextlib
import ctypes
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
from .._data import cell_state
from .._introspect import assignments, cell_sources, notebook, user_modules
from .._monitor import current
from .._process import crashes
from .._protocol import messages as m
from .._protocol.channel import Channel
from .._serialization import classes, receivers, results
from .._serialization.environment import kernel_state
from ..errors import NbddpError, SendError
from . import failures, gpu
from .collectives.position import PositionTracker
from .collectives.process_groups import ProcessGroups
from .output import Capture, hushed
from .recovery import spoiled
from .recovery.abort import Releaser
from .recovery.queued_steps import QueuedSteps
from .recovery.replicas import Replicas
from .reporting import Reporter
from .step_boundaries import Boundaries
from .step_hooks import StepHooks
from .variables import Variables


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
        self._hooks = StepHooks()
        self._boundaries = current.boundaries = Boundaries(self._hooks.catch_up, self._send)
        self._releaser = Releaser(self._groups, self._steps, self._replicas, self._send)
        self._interrupter = self._releaser.interrupter
        self._reporter = Reporter(spec, self._capture, self._groups, self._replicas, self._send)
        self._hooks.listeners += [self._steps.on_step, self._replicas.on_step, self._boundaries.on_step]
        if distributed.device().type == "cuda":
            gpu.wait_before_saving(self._releaser.prepare_save)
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
        self._releaser.begin()
        self._steps.begin()
        self._boundaries.begin(request.serial)
        if runs_code:
            classes.set_scope(f"{os.environ.get('TORCHELASTIC_RUN_ID')}:{request.serial}")
            cell_state.enter(getattr(job, "cell", None))
            crashes.mark()
            self._replicas.begin(request.serial)
        self._reporter.begin(runs_code)
        with self._variables.noting_assignments(assigned) if runs_code else contextlib.nullcontext():
            value, failure, exited = _attempt(
                lambda: self._interrupter.run(request.serial, lambda: self._do(job)),
                lambda error: self._settle(request.serial, error),
            )
        if os.getpid() != self._pid:
            os._exit(bool(failure))  # The user's own os.fork() ran off the end of the cell.
        if failure and failure.kind == "own":
            self._raised_in = request.serial
        with contextlib.suppress(RuntimeError):  # After a fatal CUDA error.
            self._hooks.catch_up()
        self._reporter.pause()
        self._interrupter.finish(request.serial)
        self._capture.finish()
        if runs_code:
            self._reporter.conclude(failed=failure is not None)
            self._groups.end_cell()
            self._variables.tidy()
        modules = user_modules.imported_files() if runs_code else {}
        is_lost = bool(failure) and gpu.is_lost()
        # What a collective's timeout ended is still on record.
        collectives = {} if is_lost else self._positions.collectives(self._groups.timed_out() or None)
        damage = dataclasses.replace(self._releaser.damage, device_lost=is_lost, spoiled=spoiled.names())
        epochs, boundary = cell_state.take_reports(), self._boundaries.stopped_at
        self._send(
            m.Done(request.serial, value, failure, assigned, collectives, modules, exited, epochs, boundary, damage)
        )

    def _settle(self, serial: int, error: BaseException | None) -> None:
        """The GPU may be far behind, and in a collective that only the kernel can tell to be stuck."""
        if not self._releaser.is_settled() and os.getpid() == self._pid:
            if error:
                self._send(m.Failed(serial, failures.outline(error)))
            self._interrupter.hold(self._releaser.is_settled)
        self._steps.drop_partial_state()

    def _do(self, job: m.Job) -> object:
        match job:
            case m.Join():
                with hushed():
                    self._groups.join(job.store_port, job.backend)
                return list(filter(None, [self._groups.creation.note]))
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
                return self._recover(job)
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

    def _recover(self, job: m.Recover) -> list[str]:
        # The fault may be that memory ran out. So all that can go goes first, and NCCL needs some beside torch's.
        self._replicas.drop_gradients()
        gpu.free_cache()
        with hushed():
            new_groups = self._groups.rebuild(job.generation)
        self._replicas.drop_reducers(new_groups)
        self._groups.drop_retired()
        gpu.free_cache()
        lines = self._replicas.mend(job, new_groups, raised=self._raised_in == job.failed)
        self._reporter.mend()
        gpu.wait()
        gpu.free_cache()
        # The old groups' threads and buckets leave holes in glibc's heaps, which would add up over many faults.
        with contextlib.suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
        return lines

    def _listen(self) -> None:
        try:
            while True:
                match self._channel.receive():
                    case m.Request(aside=True) as request:
                        threading.Thread(target=self._handle_aside, args=(request,), daemon=True).start()
                    case m.Request() as request:
                        self._requests.put(request)
                    case m.Pause() as pause:
                        self._boundaries.pause(pause)
                    case m.Preserve() | m.Release() as message:
                        self._releaser.hear(message)
                    case m.Abort(serial, delay):
                        self._boundaries.cancel(serial)
                        self._interrupter.abort(serial, delay)
                    case m.Where(poll):
                        self._send(self._position(poll))
                    case m.Stop():
                        self._requests.put(None)
        except EOFError:
            pass
        except BaseException:
            # A rank that lived on without this thread would keep every later cell waiting.
            traceback.print_exc()
        os._exit(1)

    def _position(self, poll: int) -> m.Position:
        try:
            return self._positions.position(poll, self._interrupter.phase, self._interrupter.is_shielded())
        except Exception:
            # It looks into frames and objects that the main thread is changing. The next poll will do.
            return m.Position(poll)

    def _handle_aside(self, request: m.Request) -> None:
        value, failure, _ = _attempt(lambda: self._do(request.job), lambda error: None)
        self._send(m.Done(request.serial, value, failure))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The listening thread sees that the kernel has gone.
            self._channel.send(message)


def _attempt(
    job: Callable[[], object], on_raise: Callable[[BaseException | None], None]
) -> tuple[object, m.Failure | None, bool]:
    """The job's value or its failure, and whether it ended with a successful `sys.exit`, which is no error."""
    try:
        return job(), None, False
    except BaseException as error:
        when = time.time()
        # Scripts end with sys.exit(main()). If others still need this rank, that shows as a deadlock.
        exited = isinstance(error, SystemExit) and not error.code and error.__context__ is None
        on_raise(None if exited else error)
        return None, None if exited else failures.describe(error, when), exited


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NbddpError(f"{what} cannot be used in a rank, which has no keyboard. {advice}")

    return refuse
