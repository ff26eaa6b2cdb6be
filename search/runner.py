"""One session of a run, from the options to the exported report. `run_session` lists its steps."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from msa_search.data.errors import InputError
from msa_search.search.config.bundled_spaces import find_space
from msa_search.search.config.options import SearchOptions
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.exceptions import SearchFailed
from msa_search.search.executor.driver.active_jobs import ActiveJobs
from msa_search.search.executor.driver.coordinator import Coordinator
from msa_search.search.executor.driver.dispatcher import Dispatcher, SessionPoller
from msa_search.search.executor.driver.hardware import get_versions
from msa_search.search.executor.driver.ray_backend import RayBackend
from msa_search.search.executor.signals import TIME_LIMIT, StopHandler, Stopped
from msa_search.search.hpo.job_queue import JobQueue
from msa_search.search.hpo.phases import PHASES, Phase, create_phases
from msa_search.search.hpo.warm_start import import_trials
from msa_search.search.output.console import print_line, print_status_if_slow
from msa_search.search.output.export import export_report, export_tables
from msa_search.search.output.preflight import print_data_summary, print_session_summary
from msa_search.search.output.progress import ProgressDisplay
from msa_search.search.output.status import print_result
from msa_search.search.prepare import PreparedInputs, check_custom_model, compute_model_signature, prepare_inputs
from msa_search.search.resolver import ResolvedConfig, resolve_budget, resolve_config
from msa_search.search.run_checks import check_config_unchanged, check_model_unchanged, check_run_directory
from msa_search.search.storage.ledger import Ledger, LockedRunDirectory, lock_run_directory, read_run
from msa_search.search.storage.ledger_file import LedgerOwnershipError
from msa_search.search.storage.pending_options import merge_pending_options, persist_pending_options
from msa_search.search.storage.records import RULE_VERSIONS, Header, Record, Session
from msa_search.search.storage.retention import remove_stale_files
from msa_search.search.storage.run_state import RunState

_MAX_EXPORT_FRACTION = 0.01  # of the driver's time


@dataclass(frozen=True)
class SessionResult:
    run: RunState
    timed_out: bool


def run_session(options: SearchOptions) -> SessionResult:
    """Raises InputError before training starts, and SearchFailed or Stopped once the run is resumable."""
    stop_handler, options = StopHandler(options.time_limit), merge_pending_options(options)
    with stop_handler.handle_signals(), ExitStack() as stack:
        driver = _SessionDriver(options, stop_handler)
        locked_directory = stack.enter_context(lock_run_directory(driver.directory))
        stack.callback(driver.backend.close)
        inputs = driver.prepare_session(locked_directory.run)
        with driver.report_write_errors():
            ledger = driver.begin_session(locked_directory, inputs)
            phases = create_phases(ledger.run, options.command)
            driver.run_phases(ledger, phases, inputs)
            driver.export_results(ledger)
    return driver.finish_session(ledger.run, phases)


class _SessionDriver:
    def __init__(self, options: SearchOptions, stop_handler: StopHandler) -> None:
        """Resolves and validates the options. It writes nothing, so an error leaves no empty run directory."""
        self._options, self._stop_handler = options, stop_handler
        self._failure: str | None = None
        with print_status_if_slow("Reading the data"):
            self._resolved = resolved = resolve_config(options, read_run(options.resume) if options.resume else None)
        self.directory = options.resume or options.out or Path("runs") / f"{resolved.space.name}-{resolved.source.name}"
        recorded = None if options.resume else _read_recorded_config(self.directory)
        if recorded and recorded.describe_changes(resolved.config):  # the defaults may have changed since its release
            self._resolved = resolved = resolve_config(options, recorded=recorded)
        print_data_summary(resolved)
        self._parent_run = _read_parent_run(options, self.directory)
        check_run_directory(self.directory, options, resolved)
        if not self.directory.exists():
            origin, _ = import_trials(self._parent_run, resolved.config, resolved.conditional_space)
            resolve_budget(options, resolved, None, origin.trials if origin else 0)
        self.backend = RayBackend(options, resolved)

    def prepare_session(self, previous_run: RunState | None) -> PreparedInputs:
        """Fetch the encoders and encode the frames. For an existing run, also check that nothing has changed."""
        options, resolved = self._options, self._resolved
        if previous_run:
            # Compare without the fingerprints first, since computing them can be slow.
            without_fingerprints = previous_run.config.model_copy(update={"fingerprints": {}})
            check_config_unchanged(self.directory, without_fingerprints, resolved.config)
            inputs = prepare_inputs(resolved, options.allows_gpus, self._stop_handler.raise_if_stopped)
            check_config_unchanged(self.directory, previous_run.config, inputs.config)
            check_model_unchanged(previous_run, resolved)
            return inputs
        self.backend.start_private_ray()  # its workers import their libraries during `prepare_inputs`
        with persist_pending_options(self.directory, _make_paths_absolute(options, resolved)):
            inputs = prepare_inputs(resolved, options.allows_gpus, self._stop_handler.raise_if_stopped)
            check_custom_model(resolved, inputs.cache_paths, options.allows_gpus)
            if self._parent_run:
                check_model_unchanged(self._parent_run, resolved)
        return inputs

    def begin_session(self, locked_directory: LockedRunDirectory, inputs: PreparedInputs) -> Ledger:
        options, resolved, previous_run = self._options, self._resolved, locked_directory.run
        origin, imported_records = import_trials(self._parent_run, inputs.config, resolved.conditional_space)
        budget = resolve_budget(options, resolved, previous_run, origin.trials if origin else 0)
        phase_records: list[Record] = []
        for phase in PHASES:
            if previous_run and phase.command == options.command:
                phase_records += phase.create_records(previous_run, resolved)
        with print_status_if_slow("Joining the cluster"):
            placement = self.backend.get_placement()
        session = Session(
            command=options.format_command(),
            goal=budget,
            data=str(resolved.source.path) if resolved.source.path else None,
            cache_dir=str(resolved.cache_root)
            if options.cache_dir or (previous_run and previous_run.cache_dir)
            else None,
            moved=resolved.moved_encoders,
            workers=placement.slots,
            threads=placement.threads,
            hardware=placement.hardware,
            versions=get_versions(),
            rules=RULE_VERSIONS,
            read_options=resolved.read_options,
            model_signature=compute_model_signature(resolved, previous_run.config if previous_run else inputs.config),
            frame_encoders=inputs.frame_encoders,
        )
        header = Header(
            plan=inputs.config, space=resolved.space, sets=resolved.overrides, versions=session.versions, origin=origin
        )
        self._stop_handler.is_deferred = True
        ledger = locked_directory.begin_session(header, session, imported_records)
        if resolved.model.source:
            resolved.model.source.write(self.directory / "source")
        for record in phase_records:
            ledger.append(record)
        return ledger

    def run_phases(self, ledger: Ledger, phases: list[Phase], inputs: PreparedInputs) -> None:
        resolved, run = self._resolved, ledger.run
        print_session_summary(run, self.directory, phases)
        remove_stale_files(run)
        active_jobs: ActiveJobs = {}
        display = ProgressDisplay(run, phases, active_jobs)
        retry_failed = bool(self._options.retry_failed)
        queue = JobQueue(ledger, resolved.conditional_space, resolved.source.dataset, active_jobs, retry_failed)
        coordinator = Coordinator(queue, phases, active_jobs, resolved.model, inputs.cache_paths, display)
        on_tick = _create_tick_callback(ledger, display, self._stop_handler)
        try:
            with display.show():
                self.backend.serve(Dispatcher(coordinator, self.backend.get_placement(), on_tick))
        except LedgerOwnershipError:
            raise
        except SearchFailed as error:
            self._failure = str(error)  # re-raised by `finish_session` after the tables are written

    def export_results(self, ledger: Ledger) -> None:
        remove_stale_files(ledger.run)
        export_report(ledger.run)
        _restore_ledger(ledger)

    def finish_session(self, run: RunState, phases: list[Phase]) -> SessionResult:
        stop = self._stop_handler.stop
        print_result(run, phases, stop.cause if stop else None)
        failures = [self._failure, *([] if stop or self._failure else (phase.find_failure() for phase in phases))]
        if failure := next(filter(None, failures), None):
            raise SearchFailed(failure)
        if stop and stop != TIME_LIMIT:  # so that Ctrl-C also ends a script's loop over searches
            raise Stopped(stop, is_before_training=False)
        return SessionResult(run, timed_out=stop is not None)

    @contextmanager
    def report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SearchFailed(
                self._failure
                or f"cannot write {error.filename or self.directory} ({error.strerror or error}); every finished trial "
                "is in the ledger, so free disk space or grant write permission, and resume"
            ) from error


def _read_recorded_config(directory: Path) -> SearchConfig | None:
    try:
        return read_run(directory).config
    except InputError:  # a corrupt ledger is reported when the directory is locked
        return None


def _read_parent_run(options: SearchOptions, directory: Path) -> RunState | None:
    """The run that --from names, unless the run in `directory` has already imported it."""
    if options.start_from is None:
        return None
    try:
        origin = read_run(directory).header.origin
    except InputError:
        return read_run(options.start_from)
    if origin is None or Path(origin.folder) != options.start_from.resolve():
        raise InputError(
            f"--from {options.start_from} starts a new run, and {directory} already contains one; "
            "name another with --out"
        )
    return None


def _make_paths_absolute(options: SearchOptions, resolved: ResolvedConfig) -> SearchOptions:
    return replace(
        options,
        space=options.space and str(find_space(options.space).resolve()),
        data=resolved.source.path,
        cache_dir=options.cache_dir and resolved.cache_root,
        start_from=options.start_from and options.start_from.resolve(),
        settings=resolved.overrides,
    )


def _restore_ledger(ledger: Ledger) -> None:
    ledger.file.restore_if_changed()
    while ledger.file.notices:
        print_line(ledger.file.notices.pop(0))


def _create_tick_callback(ledger: Ledger, display: ProgressDisplay, stop_handler: StopHandler) -> SessionPoller:
    run = ledger.run
    exported_trial_count, next_export_time = run.finished_trial_count, 0.0

    def on_tick() -> bool:
        nonlocal exported_trial_count, next_export_time
        _restore_ledger(ledger)
        display.refresh()
        # The tables are exported periodically, since kill -9 leaves no time to write them.
        if (start_time := time.monotonic()) > next_export_time and run.finished_trial_count != exported_trial_count:
            export_tables(run)
            exported_trial_count = run.finished_trial_count
            next_export_time = start_time + (time.monotonic() - start_time) / _MAX_EXPORT_FRACTION
        return stop_handler.get_stop_reason() is None

    return on_tick
