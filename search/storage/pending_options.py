"""Stores a new run's options until its ledger has a header, so that --resume works after interrupted preparation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from msa_search.data.errors import InputError
from msa_search.data.filesystem import remove_path, write_text
from msa_search.search.config.options import SEARCH_COMMAND, SearchOptions

PENDING_OPTIONS_FILE_NAME = "request.json"
_OPTIONS_ADAPTER = TypeAdapter(SearchOptions)
_PER_SESSION_OPTIONS = ("out", "resume", "time_limit", "workers", "gpus_per_trial", "address")


@contextmanager
def persist_pending_options(directory: Path, options: SearchOptions) -> Iterator[None]:
    """`options` must have absolute paths. An InputError in the block removes the file, as does `begin_session`."""
    defaults: dict[str, Any] = dict.fromkeys(_PER_SESSION_OPTIONS)
    write_text(
        directory / PENDING_OPTIONS_FILE_NAME,
        _OPTIONS_ADAPTER.dump_json(replace(options, **defaults), indent=1).decode(),
    )
    try:
        yield
    except InputError:
        remove_path(directory / PENDING_OPTIONS_FILE_NAME)
        raise


def merge_pending_options(options: SearchOptions) -> SearchOptions:
    """The options that restart the run in `options.resume`, if it was interrupted before its ledger had a header."""
    if (
        options.resume is None
        or options.command != SEARCH_COMMAND
        or not (path := options.resume / PENDING_OPTIONS_FILE_NAME).is_file()
    ):
        return options
    try:
        pending_options = _OPTIONS_ADAPTER.validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(f"{path} is corrupt; delete it, and start the search again with --space") from None
    explicit_options: dict[str, Any] = {name: value for name, value in vars(options).items() if value is not None}
    explicit_options |= {
        "settings": (pending_options.settings or {}) | (options.settings or {}),
        "out": options.resume,
        "resume": None,
    }
    return replace(pending_options, **explicit_options)
