"""File operations: UTF-8 reads, atomic writes, digests and checksums."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msa_search.data.errors import InputError

LEDGER_FILE_NAME = "ledger.jsonl"  # its presence identifies a run directory


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is synced and renamed to `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target.with_name(f".{uuid.uuid4().hex[:12]}.partial.{target.name}")
    try:
        yield temp_path
        for path in [*temp_path.rglob("*"), temp_path]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        if temp_path.is_dir():
            remove_path(target)
        temp_path.replace(target)
    finally:
        remove_path(temp_path)


def read_text(path: Path) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line_number}: the byte {error.object[error.start]:#04x} is not UTF-8, so the file has another "
            "encoding; save it as UTF-8 (in Excel, as 'CSV UTF-8')"
        ) from None
    if "\0" in text:
        raise InputError(f"{path}: contains NUL bytes, so it is UTF-16 or binary; save it as UTF-8")
    return text


def write_text(target: Path, text: str) -> None:
    with write_atomically(target) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, name_pattern: str = "*") -> None:
    """Remove the temporary files of killed writers. The caller must hold the lock on `directory`."""
    for path in directory.glob(f".*.partial.{name_pattern}"):
        remove_path(path)


def compute_digest(*parts: object) -> str:
    return hashlib.sha256("\n".join(map(str, parts)).encode(errors="backslashreplace")).hexdigest()[:16]


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_stat_key(*paths: Path) -> str:
    """A key that changes when a file in `paths` is modified, even if its size and mtime are restored."""
    stats = [(path.resolve(), path.stat()) for path in paths]
    return compute_digest(*((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats))
