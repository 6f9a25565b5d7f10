"""Hold a run's folder for one process, in a way that a kill cannot make permanent."""

from __future__ import annotations

import errno
from contextlib import suppress
from pathlib import Path
from typing import Self

import filelock

from patchstudy.study import progress
from patchstudy.study.errors import Refusal

LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as Lustre and NFS say it


class Lock:
    """The system's lock, which ends with its process. Where a file system has none, a lease that must be renewed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: filelock.BaseFileLock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
        self._claim: bytes | None = None  # what this process wrote in its lease, if it has one

    def __enter__(self) -> Self:
        """Refuses if another process holds the folder."""
        try:
            self._acquire()
        except filelock.Timeout as error:
            raise Refusal(
                f"Another patchstudy process is working in {self.folder}, and holds {error.lock_file}. "
                "Wait for it, or use another folder."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._claim = None
        self._held.release()

    def _acquire(self) -> None:
        try:
            self._held.acquire(timeout=0)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            lease = self.folder / ".lease"
            if lease.exists():
                progress.note(f"Waiting up to {LEASE_SECONDS:g} seconds, to see whether {lease} is still renewed")
            self._held = filelock.SoftFileLease(lease, lease_duration=LEASE_SECONDS)
            self._held.acquire(timeout=1.2 * LEASE_SECONDS)
            self._claim = self._lease_on_disk()

    def _lease_on_disk(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return Path(self._held.lock_file).read_bytes()
        return None

    def require_held(self) -> None:
        """Refuse to write once another process has taken the lease, as it may while this one is suspended."""
        if self._claim and self._claim != self._lease_on_disk():
            raise Refusal(f"This process has lost its hold on {self.folder} to another, and so writes no more.")
