"""A rank's loop: the main thread does the jobs, and another reads the kernel's messages."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
import os
import queue
import threading
import traceback
from typing import Any, NoReturn

from .. import _log
from .._compat import registry, stdlib_process
from .._data import cell_state
from .._fail_soft import cause
from .._introspect import assignments, cell_sources, lookup, notebook, user_modules
from .._monitor import current
from .._process import crashes
from .._protocol import messages as m
from .._protocol.channel import Channel
from .._protocol.keyboard_messages import Found, Lookup, Typed
from .._protocol.process_messages import RankSpec
from .._protocol.stop_messages import Abort, Assigned, Pause, Preserve, Proceed, Release
from .._serialization import classes, receivers, return_values
from .._serialization.environment import kernel_state
from .._step_hooks import step_hooks
from ..errors import SendError
from . import background, failures, gpu, loop_state, weights
from .attempts import attempt, clear_frames, described, guarded
from .collectives.position import PositionTracker
from .collectives.process_groups import ProcessGroups
from .debugging.breakpoints import Breakpoints
from .debugging.kept_frames import KeptFrames
from .debugging.keyboard import Keyboard
from .descriptor_reserve import DescriptorReserve
from .output import Capture, silenced_stdout
from .recovery import spoiled
from .recovery.abort import Releaser
from .recovery.queued_steps import QueuedSteps
from .replacement import handover, holdings, resuming
from .replacement.agreement import DigestReporter
from .replacement.parking import ParkedTensors
from .replacement.rejoin import RecoveryWithNewcomers as Recovery
from .reporting import Reporter
from .step_boundaries import StepBoundaries
from .variables import Variables

_NOTING = "note which variables were assigned"
_DIGESTING = "note what the ranks agree on"


class Server:
    """The fork server makes one for all its forks, so only `serve` may look at the process or its environment."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._variables = shell, Variables()
        self._requests: queue.SimpleQueue[m.Request | None] = queue.SimpleQueue()
        self._groups, self._steps = ProcessGroups(), QueuedSteps()
        self._positions = PositionTracker(self._groups)
        self._recovery = Recovery(self._groups)
        self._digests, self._nested_digests = DigestReporter(self._send), DigestReporter(lambda _: None)
        self._boundaries = StepBoundaries(self._send, self)
        self._releaser = Releaser(self._groups, self._steps, self._send)
        self._interrupter = self._releaser.interrupter
        self._parked = ParkedTensors()
        # While a request is nested in a background run: that run's optimizers. Otherwise None.
        self._paused_optimizers: list[Any] | None = None
        # The last cell that was not nested, and whether it is paused at a forward pass.
        self._code, self._is_mid_pass = "", False
        self._contested: frozenset[str] = frozenset()
        self._marker = assignments.Marker(lambda: self._contested)
        self._keyboard, self._frames = Keyboard(self._send, self._before_prompt), KeptFrames()
        self._breakpoints = Breakpoints(self._keyboard)

    def serve(self, spec: RankSpec, channel: Channel, reserve: DescriptorReserve) -> NoReturn:
        self._rank, self._is_remote, self._channel, self._reserve = spec.rank, spec.is_remote, channel, reserve
        self._pid = self._keyboard.pid = os.getpid()
        self._kernel = receivers.RemoteReceivers() if spec.is_remote else receivers.Receivers()
        _log.forward = lambda *line: self._send(m.Log(*line))
        self._capture = Capture(spec, self._send, self._groups.without_abort_reports)
        self._reporter = Reporter(spec, self._capture, self._groups, self._send)
        current.boundaries = self._boundaries  # Each fork clears it.
        self._releaser.install()
        if shell := self._shell:
            shell.on_output, shell.on_statement = self._capture.publish, self._reporter.note_statement
            shell.after_command = self._interrupter.raise_if_aborted
            shell.ast_transformers.append(self._marker)
        threading.Thread(target=self._listen, name="nbddp-listen", daemon=True).start()
        self._reporter.start()
        while not guarded("finish a request", lambda: self._handle(self._requests.get())):
            pass
        try:
            # As at a script's end: files that were left open are flushed, and loggers finish.
            stdlib_process.run_exit_handlers()
            notebook.namespace().clear()
        finally:
            os._exit(0)

    def get_ready_to_nest(self) -> bool:
        """At a step boundary. Returns whether it is, which it is not until the GPU has finished."""
        if not self._releaser.is_settled():
            return False
        with self._interrupter.suspended():
            guarded("send the last of the output", self._capture.drain)
            self._send(Assigned(self._boundaries.serial, guarded(_NOTING, self._variables.take_assigned) or {}))
            guarded(_NOTING, self._variables.note_bindings)
        return True

    def serve_nested(self) -> None:
        """Do the requests that have come, and leave the one that is paused as it was."""
        if self._requests.empty():
            return
        with self._interrupter.suspended(), self._reporter.suspended(), contextlib.ExitStack() as stack:
            guarded("set the run's random streams aside", stack.enter_context, loop_state.own_random_streams())
            # Or the run's limit on output would hold for the nested cell.
            guarded("send the last of the output", self._capture.finish)
            self._paused_optimizers = guarded("list the run's optimizers", self._boundaries.optimizers) or []
            self._is_mid_pass = not self._boundaries.has_batches
            # Only an idle rank is told to exit, so each is a request.
            while not self._requests.empty() and (request := self._requests.get()):
                with self._boundaries.nested(request.serial):
                    guarded("finish a request", self._handle, request)
            self._paused_optimizers = None
            guarded(_NOTING, self._variables.note_bindings)

    @property
    def _is_nested(self) -> bool:
        return self._paused_optimizers is not None

    def _handle(self, request: m.Request | None) -> bool:
        """Returns whether the rank is to exit. Whatever fails in here, the kernel gets its Done."""
        match request:
            case m.Request(job=m.Settle(keep)):
                self._variables.settle(keep)
            case m.Request(serial, job):
                done, runs_code = m.Done(serial), isinstance(job, m.Execute | m.Call)
                outer, self._keyboard.serial = self._keyboard.serial, serial
                try:
                    self._begin(serial, job)
                    run = self._run_code if runs_code else self._debug if isinstance(job, m.PostMortem) else self._run
                    done = run(serial, job)
                    done = self._end(done, job)
                finally:
                    self._keyboard.serial = outer
                    guarded("finish a request", self._interrupter.finish)
                    self._send_done(done)
        return request is None

    def _begin(self, serial: int, job: m.Job) -> None:
        runs_code = isinstance(job, m.Execute | m.Call)
        # Each of these may need the memory that they hold.
        if runs_code or isinstance(job, m.Deliver | m.Survey):
            guarded("release the last error's frames", self._frames.release)
        elif isinstance(job, m.Recover) and job.lacks_memory:
            guarded("keep the last error's frames", self._frames.move_to_host)
        guarded("bring the tensors back to the GPU", self._parked.restore)
        guarded("finish the last abort", self._releaser.begin)
        if not self._is_nested:
            guarded("start recording steps", self._steps.begin)
            guarded("start counting step boundaries", self._boundaries.begin, serial)
        guarded("start watching the cell", self._reporter.begin, serial, runs_code)

    def _run(self, serial: int, job: m.Job) -> m.Done:
        # Those of launch() end with their first request.
        keeps_frames = getattr(job, "touched", None) is not None
        done = attempt(
            serial,
            lambda: self._interrupter.run(serial, lambda: self._do(job)),
            self._after_raise,
            self._keep_frames if keeps_frames else clear_frames,
        )
        if os.getpid() != self._pid:
            os._exit(bool(done.failure))  # The user's own os.fork() ran off the end of the cell.
        self._reserve.release_if_needed()
        return done

    def _run_code(self, serial: int, job: m.Job) -> m.Done:
        guarded("name the cell's classes", classes.set_scope, f"{os.environ.get('TORCHELASTIC_RUN_ID')}:{serial}")
        if not self._is_nested:
            guarded("give the loaders their seed", cell_state.enter, getattr(job, "cell", None))
            guarded("count the kills for lack of memory", crashes.mark, 1.0)
            guarded("look at the wrapped models", self._recovery.begin, serial)
        guarded(_NOTING, self._variables.note_bindings)
        digests = self._digests if not self._is_nested else self._nested_digests
        guarded(_DIGESTING, digests.begin, job)
        self._reserve.fill()
        if getattr(job, "may_pause", False):
            guarded("lift the process groups' timeouts", self._groups.timeouts.lift)
            guarded("load the debugger", self._breakpoints.get_ready)
        done = self._run(serial, job)
        guarded("leave the debugger", self._breakpoints.end_cell)
        guarded("set the process groups' timeouts again", self._groups.timeouts.restore)
        assigned = guarded(_NOTING, self._variables.take_assigned) or {}
        found = guarded(_DIGESTING, digests.end, assigned, done.failure is None) or {}
        self._recovery.raised = bool(done.failure and done.failure.kind == "own") and not self._is_nested
        return dataclasses.replace(done, assigned=assigned, digests=found) if assigned or found else done

    def _debug(self, serial: int, job: m.Job) -> m.Done:
        """The user can assign names in the debugger too."""
        guarded(_NOTING, self._variables.note_bindings)
        done = self._run(serial, job)
        return dataclasses.replace(done, assigned=guarded(_NOTING, self._variables.take_assigned) or {})

    def _end(self, done: m.Done, job: m.Job) -> m.Done:
        """Send the last output and progress, and add to the Done what the kernel must know of this rank."""
        runs_code = isinstance(job, m.Execute | m.Call)
        if not (is_lost := bool(done.failure and guarded("look at the GPU", gpu.is_lost))):
            step_hooks().catch_up()
        ends_cell = runs_code and not self._is_nested
        unsaved = ends_cell and guarded("save a checkpoint", self._boundaries.end, done.failure is not None)
        guarded("stop watching the cell", self._reporter.pause)
        guarded("send the last of the output", self._capture.finish)
        if isinstance(job, m.Join) and not done.failure:  # A new rank has nothing more to tell.
            return done
        modules = None
        if ends_cell:
            guarded("reset the process group's timeout", self._groups.end_cell)
        if runs_code:
            guarded("report on the cell's training", self._reporter.conclude, done.failure is not None)
            guarded("let go of deleted variables", self._variables.tidy)
            modules = guarded("list the modules of yours that were imported", user_modules.imported_files)
        collectives = None if is_lost else guarded("count the collectives", self._positions.at_end)
        names = guarded("list the spoiled variables", spoiled.names) or ()
        damage = self._releaser.damage
        return dataclasses.replace(
            done,
            modules=modules or {},
            collectives=collectives or {},
            damage=dataclasses.replace(damage, device_lost=is_lost, spoiled=names) if is_lost or names else damage,
            epochs=guarded("report the loaders' epochs", cell_state.take_reports) or {},
            boundary=self._boundaries.stopped_at,
            unsaved=bool(unsaved),
            how_to_resume=guarded("look at the loaders", self._boundaries.how_to_resume) or (),
        )

    def _keep_frames(self, serial: int, error: BaseException, failure: m.Failure) -> None:
        self._frames.keep(serial, failures.frames_of(error), was_stopped=failure.kind in ("aborted", "peer"))
        if self._is_nested:  # The run goes on, and needs its memory.
            self._frames.move_to_host()

    def _before_prompt(self) -> None:
        self._interrupter.raise_if_aborted()
        guarded("look at the process groups' timeouts", self._groups.timeouts.warn_of_pause)
        self._capture.drain()

    def _after_raise(self, serial: int, error: BaseException | None) -> None:
        """The GPU may be far behind, and in a collective that only the kernel can tell to be stuck."""
        self._reserve.release()
        if not self._releaser.is_settled() and os.getpid() == self._pid:
            if error is not None:
                self._send(m.Failed(serial, described(failures.outline, error)))
            self._interrupter.hold(self._releaser.is_settled)
        self._steps.drop_partial_state()

    def _do(self, job: m.Job) -> object:
        self._parked.restore()
        match job:
            case m.Park():
                self._parked.park()
            case m.Join():
                registry.probe_all()
                with silenced_stdout():
                    return self._groups.join(job.store_port, job.backend, job.is_late)
            case m.Follow():
                kernel_state.follow(job.changes, self._rank if job.stream is None else job.stream)
            case m.Inspect():
                return self._variables.inspect(job)
            case m.Deliver():
                return self._variables.deliver(job)
            case m.Fetch():
                return self._fetch(job)
            case m.Execute() if self._is_nested:
                variables = loop_state.own_loop_variables(self._code, job.code, self._is_mid_pass)
                with loop_state.as_a_cell(self._paused_optimizers or []), variables:
                    self._execute(job)
            case m.Execute():
                self._code = job.code
                self._execute(job)
            case m.Call():
                self._code = ""
                return self._call(job)
            case m.LoadWeights(name):
                given, self._variables.call = self._variables.call, None
                return weights.load(name, *given)
            case m.PostMortem():
                self._post_mortem(job)
            case m.SaveCheckpoints():
                self._boundaries.save_checkpoints()
            case m.Recover():
                self._reserve.release()
                return self._recovery.run(job)
            case m.Survey():
                names = holdings.survey(job, self._variables.objects)
                return m.Holdings(names, self._recovery.subgroups(), resuming.registered_checkpoints())
            case m.Export():
                return handover.export(job, self._variables.objects, self._digests.imports, self._is_remote)
            case m.Import():
                self._digests.imports |= set(job.payload.imports)
                handover.load(job, self._variables.objects, self._is_remote)
                self._recovery.begin(0)
                return self._digests.of_all()
            case m.Resume():
                cell_state.enter(job.cell)
                return resuming.resume(job)
        return None

    def _fetch(self, job: m.Fetch) -> m.Fetched:
        for name in job.names:
            (spoiled.refuse if job.carry else spoiled.refuse_gathering)(notebook.lookup(name), f"`{name}`")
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

    def _post_mortem(self, job: m.PostMortem) -> None:
        from .debugging import debugger

        debugger.post_mortem(self._keyboard, *self._frames.as_traceback(job.failed))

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
        if job.preceding:
            answers: list[Any] = [self._do(each) or () for each in job.preceding]
            guarded(_NOTING, self._variables.note_bindings)
            # The function must not begin on one rank while it may yet fail to load on another.
            self._groups.wait_until_all_have_loaded()
            self._send(m.Loaded(self._keyboard.serial, tuple(itertools.chain(*answers))))
        call, self._variables.call = self._variables.call, None
        try:
            result = call["fn"](*call["args"], **call["kwargs"])
        finally:
            if self._shell:
                self._shell.events.trigger("post_execute")  # Shows the figures.
        gpu.wait()
        with receivers.towards(self._kernel):
            found = return_values.serialize_result(result, "result", job.shared_names)
            return return_values.pack_result(found, job.shared_names)[0]

    def _listen(self) -> None:
        try:
            while True:
                guarded("act on a message from the kernel", self._on_message, self._channel.receive())
        except EOFError:
            pass
        except BaseException:
            # A rank that lived on without this thread would keep every later cell waiting.
            traceback.print_exc()
        os._exit(1)

    def _on_message(self, message: object) -> None:
        match message:
            case m.Request(serial, job, aside=True):
                background.start("aside", lambda: self._send_done(attempt(serial, lambda: self._do(job))))
            case m.Request():
                self._requests.put(message)
                self._boundaries.wake()
            case Pause():
                self._boundaries.pause(message)
            case Proceed(serial):
                self._boundaries.proceed(serial)
            case Preserve() | Release():
                self._releaser.receive(message)
            case Abort(serial, delay):
                self._boundaries.cancel(serial)
                self._interrupter.abort(serial, delay)
            case Typed():
                self._keyboard.hear(message)
            case Lookup(number, kind, expression):
                self._send(Found(number, guarded("look up a variable", lookup.find, kind, expression)))
            case m.Where(poll):
                self._send(self._position(poll))
            case m.Stop():
                self._requests.put(None)

    def _position(self, poll: int) -> m.Position:
        try:
            return self._positions.position(poll, self._interrupter.phase, self._interrupter.is_shielded())
        except Exception as error:
            # It looks into frames and objects that the main thread is changing. The next poll will do.
            _log.debug("no position: %s", cause(error))
            return m.Position(poll)

    def _send_done(self, done: m.Done) -> None:
        try:
            self._send(done)
        except Exception as error:  # It cannot be pickled.
            self._send(m.Done(done.serial, failure=described(failures.outline, error)))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The listening thread sees that the kernel has gone.
            self._channel.send(message)
