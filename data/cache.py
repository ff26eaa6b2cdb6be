"""The cache directory, which concurrent jobs share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from msa_search.data.errors import InputError
from msa_search.data.filesystem import remove_partial_files, write_atomically


def get_cache_root(cache_directory: Path | None = None) -> Path:
    return (cache_directory or user_cache_path("msa-search")).expanduser().resolve()


@contextmanager
def report_write_errors(entry: Path) -> Iterator[None]:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.filename and entry.parent.is_dir() and not Path(error.filename).is_relative_to(entry.parent):
            raise  # the error concerns a source file, not the cache
        raise InputError(
            f"{entry.parent}: cannot write to the cache ({error.strerror or error}); "
            "free disk space there, or choose another directory with --cache-dir"
        ) from error


def build_once(entry: Path, build: Callable[[Path], object]) -> Path:
    """Return `entry`, calling `build` under a file lock to write it if it does not exist. Entries are immutable."""
    if not entry.exists():
        with report_write_errors(entry), FileLock(entry.with_name(f".{entry.name}.lock")):
            if not entry.exists():
                remove_partial_files(entry.parent, entry.name)
                with write_atomically(entry) as temp_path:
                    build(temp_path)
    return entry
