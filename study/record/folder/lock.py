"""Hold a run's folder for one process, in a way that a kill cannot make permanent."""

from __future__ import annotations

import errno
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
        self._is_lost = False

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
            self._held = filelock.SoftFileLease(lease, lease_duration=LEASE_SECONDS, on_compromise=self._on_loss)
            self._held.acquire(timeout=1.2 * LEASE_SECONDS)

    def _on_loss(self, _: object) -> None:
        self._is_lost = True

    def require_held(self) -> None:
        """Refuse to write once another process has taken the lease, as it may while this one is suspended."""
        if self._is_lost:
            raise Refusal(f"This process has lost its hold on {self.folder} to another, and so writes no more.")
