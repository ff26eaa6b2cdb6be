"""The ledger's file while a driver writes it: locked, synced, and restored if another program replaces it."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from msa_search.data.errors import InputError
from msa_search.data.filesystem import write_atomically
from msa_search.search.exceptions import SearchFailed

_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND


class LedgerOwnershipError(SearchFailed):
    """Another driver owns the run directory now, so this driver must not write to it again."""


class LedgerFile:
    """`content` is a copy in memory, since an editor or a sync tool can replace, truncate or delete the file."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, _OPEN_FLAGS, 0o666)
        self.notices: list[str] = []
        try:
            _acquire_lock(path.parent, self._descriptor)
            with os.fdopen(self._descriptor, "rb", closefd=False) as file:
                self.content = bytearray(file.read())
        except BaseException:
            self.close()
            raise
        self._version = _get_version(os.fstat(self._descriptor))

    def close(self) -> None:
        os.close(self._descriptor)

    def append(self, lines: bytes) -> None:
        self.restore_if_changed()
        try:
            remaining = memoryview(lines)
            while remaining:
                remaining = remaining[os.write(self._descriptor, remaining) :]
            os.fsync(self._descriptor)
            self.content += lines
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, len(self.content))
            raise
        finally:
            self._version = _get_version(os.fstat(self._descriptor))

    def rewrite(self, content: bytes) -> None:
        """Replace the file atomically. The new file is locked before it is renamed to `path`."""
        with write_atomically(self.path) as temp_path:
            temp_path.write_bytes(content)
            with suppress(FileNotFoundError):
                temp_path.chmod(self.path.stat().st_mode)
            descriptor = os.open(temp_path, _OPEN_FLAGS)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.close()
        self._descriptor, self.content = descriptor, bytearray(content)
        self._version = _get_version(os.fstat(descriptor))

    def restore_if_changed(self) -> None:
        disk_content = b""
        with suppress(FileNotFoundError):
            file_stat = self.path.stat()
            if _get_version(file_stat) == self._version and file_stat.st_size == len(self.content):
                return
            disk_content, is_same_file = self.path.read_bytes(), os.path.samestat(file_stat, os.fstat(self._descriptor))
            # Only its timestamp changed, or its inode number, which some network file systems do not keep stable.
            if disk_content == self.content and (is_same_file or is_locked(self.path)):
                self._version = _get_version(file_stat)
                return
            if not is_same_file and is_locked(self.path):
                backup_path = self._write_backup("recovered", self.content)
                raise LedgerOwnershipError(
                    f"{self.path} was replaced, and another search now writes to it; this search's results are in "
                    f"{backup_path}. To keep them, copy it to an empty directory as {self.path.name}, and resume there"
                )
        backup_note = (
            ""
            if self.content.startswith(disk_content)
            else f" The other version is {self._write_backup('replaced', disk_content)}."
        )
        self.rewrite(bytes(self.content))
        self.notices.append(
            f"{self.path} was replaced or deleted by another program, and has been restored.{backup_note}"
        )

    def _write_backup(self, suffix: str, content: bytes | bytearray) -> Path:
        backup_path = self.path.with_name(f"{self.path.name}.{suffix}-{time.time_ns()}")
        with write_atomically(backup_path) as temp_path:
            temp_path.write_bytes(content)
        return backup_path


def _get_version(file_stat: os.stat_result) -> tuple[int, int, int]:
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


def is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _acquire_lock(directory: Path, descriptor: int) -> None:
    for _ in range(10):  # the `status` command holds the lock briefly
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
        except OSError as error:
            raise InputError(
                f"{directory}: its file system does not support locks ({error.strerror}); choose another --out"
            ) from None
    raise InputError(f"{directory}: another search is running there; monitor it with `msa-search status`, or use --out")
