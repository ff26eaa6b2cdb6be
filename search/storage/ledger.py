"""ledger.jsonl: appended and synced only by the driver, under a lock that is released when the driver exits."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from msa_search.data.errors import InputError
from msa_search.data.filesystem import LEDGER_FILE_NAME, remove_path
from msa_search.search.config.options import get_resume_command
from msa_search.search.storage.ledger_file import LedgerFile, is_locked
from msa_search.search.storage.migration import migrate_header, recheck_standard_split
from msa_search.search.storage.pending_options import PENDING_OPTIONS_FILE_NAME
from msa_search.search.storage.records import FORMAT, Header, Record, Session
from msa_search.search.storage.run_state import RunState

RUN_OUTPUTS = ("tables", "checkpoints", "weights", "source", "best.yaml", "report.html")
_RECORD_ADAPTER: TypeAdapter[Record] = TypeAdapter(Record)


def read_run(directory: Path) -> RunState:
    """Takes no lock, so it works while a search runs."""
    try:
        run = _replay_ledger(directory, (directory / LEDGER_FILE_NAME).read_bytes())
    except OSError as error:
        raise InputError(
            f"{directory}: not a run directory ({LEDGER_FILE_NAME}: {error.strerror}); "
            "name one, such as runs/misa_gmc-mosi"
        ) from None
    if run is None and (directory / PENDING_OPTIONS_FILE_NAME).exists():
        raise InputError(
            f"{directory}: its search has not finished preparing the data; "
            f"if it was stopped, run {get_resume_command(directory)}"
        )
    if run is None:
        raise InputError(f"{directory}: its {LEDGER_FILE_NAME} contains no run; start the search again with --space")
    return run


def is_running(directory: Path) -> bool:
    return is_locked(directory / LEDGER_FILE_NAME)


def _replay_ledger(directory: Path, content: bytes) -> RunState | None:
    """Bytes after the last newline are an incomplete write, and are ignored."""
    run, stored_format = None, FORMAT
    gc.disable()  # repeated collections of the growing heap would double the replay time
    try:
        for line_number, line in enumerate(content.split(b"\n")[:-1], 1):
            try:
                if run is None:
                    header = json.loads(line)
                    _check_format(directory, stored_format := header["format"])
                    header = migrate_header(header) if stored_format == 1 else header
                    run = RunState(directory.absolute(), Header.model_validate(header))
                else:
                    run.apply(_RECORD_ADAPTER.validate_json(line))
            except (ValueError, LookupError, TypeError) as error:
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
                raise InputError(
                    f"{directory / LEDGER_FILE_NAME}:{line_number}: this line is corrupt ({cause}), and nothing was "
                    f"changed; restore the file from a backup, or keep only the {line_number - 1} lines above "
                    "to resume from there"
                ) from None
    finally:
        gc.enable()
    if run and stored_format == 1:
        run.header = run.header.model_copy(update={"plan": recheck_standard_split(run.config, run.clips)})
    return run if run and run.sessions else None


def _check_format(directory: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(
            f"{directory}: written in format {version}, and this release reads {FORMAT}; upgrade msa-search"
        )


class Ledger:
    def __init__(self, file: LedgerFile, run: RunState) -> None:
        self.file, self.run = file, run

    def append(self, record: Record) -> None:
        self.file.append(_serialize_records(record))
        self.run.apply(record)


def _serialize_records(*records: Record) -> bytes:
    # Not through _RECORD_ADAPTER, which would write NaN as null.
    return "".join(record.model_dump_json() + "\n" for record in records).encode()


class LockedRunDirectory:
    """A run directory with an exclusive write lock. `run` is None until the first session begins."""

    def __init__(self, directory: Path, file: LedgerFile) -> None:
        self.directory, self._file, self.run = directory, file, _replay_ledger(directory, bytes(file.content))

    def begin_session(self, header: Header, session: Session, imported_records: Sequence[Record] = ()) -> Ledger:
        """A ledger without a `Session` record is treated as empty. A ledger in an older format is migrated here."""
        content = bytes(self._file.content)
        if self.run is None:
            self.run = RunState(self.directory.absolute(), header)
            for record in imported_records:
                self.run.apply(record)
            self._file.rewrite(_serialize_records(header, *imported_records))
        else:
            first_line, _, remaining_lines = content[: content.rfind(b"\n") + 1].partition(b"\n")
            if json.loads(first_line)["format"] < FORMAT:
                # The data is loaded now, so take `standard_split` from the current reader.
                config = self.run.config.model_copy(update={"data": header.plan.data})
                self.run.header = self.run.header.model_copy(update={"plan": config})
                self._file.rewrite(_serialize_records(self.run.header) + remaining_lines)
            elif not content.endswith(b"\n"):
                self._file.rewrite(first_line + b"\n" + remaining_lines)
        ledger = Ledger(self._file, self.run)
        ledger.append(session)
        remove_path(self.directory / PENDING_OPTIONS_FILE_NAME)
        return ledger


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[LockedRunDirectory]:
    def check_no_outputs() -> None:
        if existing_outputs := [name for name in RUN_OUTPUTS if (directory / name).exists()]:
            raise InputError(
                f"{directory}: contains {existing_outputs[0]} but no usable {LEDGER_FILE_NAME}, and a new run would "
                "overwrite it; restore the ledger, or choose another --out"
            )

    try:
        if not (directory / LEDGER_FILE_NAME).exists():
            check_no_outputs()
        directory.mkdir(parents=True, exist_ok=True)
        file = LedgerFile(directory / LEDGER_FILE_NAME)
    except OSError as error:
        raise InputError(
            f"{directory}: cannot write there ({error.strerror}); grant write permission, or choose another --out"
        ) from None
    with closing(file):
        locked_directory = LockedRunDirectory(directory, file)
        if locked_directory.run is None:
            check_no_outputs()
        yield locked_directory
