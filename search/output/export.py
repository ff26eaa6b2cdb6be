"""Writes a run's tables and report. Everything that `reports` shows comes from these files."""

import json
import os
import shlex
import tempfile
from pathlib import Path

import pyarrow.parquet

from msa_search.data.errors import InputError
from msa_search.data.filesystem import LEDGER_FILE_NAME, write_atomically, write_text
from msa_search.reports.builder import build_report
from msa_search.search.output.best_config import write_best_config
from msa_search.search.output.console import print_line
from msa_search.search.output.run_description import describe_run
from msa_search.search.output.run_tables import TABLE_BUILDERS, build_table
from msa_search.search.storage.ledger import read_run
from msa_search.search.storage.run_state import RunState


def export_tables(run: RunState) -> None:
    _write_tables(run, run.directory / "tables")
    write_best_config(run)


def _write_tables(run: RunState, directory: Path) -> None:
    for name in TABLE_BUILDERS:
        with write_atomically(directory / f"{name}.parquet") as temp_path:
            pyarrow.parquet.write_table(build_table(run, name), temp_path)
    write_text(directory / "run.json", json.dumps(describe_run(run), indent=1))


def export_report(run: RunState) -> None:
    export_tables(run)
    build_report([run.directory], run.directory)


def rebuild_reports(directories: list[Path], output_directory: Path | None, should_write_journal: bool) -> None:
    directories = list({directory.resolve(): directory for directory in directories}.values())
    runs = [read_run(directory) for directory in directories]
    if len(runs) > 1 or output_directory:
        output_directory = output_directory or Path("comparison")
        if (output_directory / LEDGER_FILE_NAME).exists():
            raise InputError(
                f"--out {output_directory} is a run directory, and its report would be overwritten; "
                "name another directory"
            )
    try:
        with tempfile.TemporaryDirectory() as temp_directory:
            table_directories = []
            for index, (directory, run) in enumerate(zip(directories, runs, strict=True)):
                if output_directory is None or os.access(directory, os.W_OK):
                    export_report(run)
                    print_line(f"Wrote {directory / 'report.html'} and {directory / 'tables'}.")
                    table_directories.append(directory)
                    journal_path = directory / "optuna.log"
                else:  # the run directory is read-only, so all files go to `output_directory`
                    table_directories.append(Path(temp_directory, str(index), directory.resolve().name))
                    _write_tables(run, table_directories[-1] / "tables")
                    journal_path = output_directory / (f"optuna-{index + 1}.log" if len(runs) > 1 else "optuna.log")
                if should_write_journal:
                    from msa_search.search.hpo.study import write_journal

                    write_journal(run, journal_path)
                    print_line(f"Open the study with: optuna-dashboard {shlex.quote(str(journal_path))}")
            if output_directory:
                build_report(table_directories, output_directory)
                print_line(f"Wrote {output_directory / 'report.html'} and {output_directory / 'tables'}.")
    except OSError as error:
        raise InputError(
            f"cannot write {error.filename or 'the report'} ({error.strerror or error}); "
            "free some space or allow the write, or write the report elsewhere with --out DIR"
        ) from None
