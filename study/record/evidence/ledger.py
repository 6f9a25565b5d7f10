"""The ledger: each look that this user has taken at any family, whether or not its run still exists.

It is one SQLite file in the user's state folder. It holds hashes, run ids and dates, and no text of the user's.
"""

from __future__ import annotations

import os
import sqlite3
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import platformdirs
from pydantic import BaseModel, Field

from patchstudy.analysis.deviations import Deviation, note
from patchstudy.analysis.runs.history import now
from patchstudy.study import progress

UNREADABLE = "The ledger of earlier looks could not be read, so only this run's lineage and neighbours were searched"
UNWRITABLE = "The ledger of looks could not be written, so a later run elsewhere will not learn of this one"
UNPATCHED = "unpatched"  # the stage of the row that has what a look scored and did not patch
_FILE = "ledger.sqlite"
_WAIT_SECONDS = 20  # for another process to finish writing
# Every statement here runs on SQLite 3.8.2, with no extension: clusters keep old versions.
_KEYS_AT_ONCE = 900  # an old SQLite takes 999 parameters
_TABLES = """
CREATE TABLE IF NOT EXISTS looks (
    id INTEGER PRIMARY KEY, run TEXT, stage TEXT, study TEXT, revision TEXT, weights TEXT, rehearsal INTEGER, day TEXT,
    UNIQUE (run, stage, study, revision, weights, rehearsal, day)
);
CREATE TABLE IF NOT EXISTS families (key TEXT, look INTEGER, PRIMARY KEY (key, look)) WITHOUT ROWID;
"""
ByStage = dict[str, set[str]]  # the keys that each stage of a look has scored


class Unavailable(Exception):
    """The ledger cannot be used. That is disclosed, and stops nothing."""


class Look(BaseModel, frozen=True):
    """Which run scored some families, for which study and on which model. The ledger has a row for each stage of it."""

    run: str  # its id, or nothing for a notebook's look
    study: str  # the hash of what it tests
    revision: str
    weights: str | None  # their checksum, if that is known
    rehearsal: bool
    day: str = Field(default_factory=lambda: now()[:10], exclude=True)  # which a lineage does not keep


def location() -> Path:
    """The ledger's file: the one that PATCHSTUDY_LEDGER names, or else the one in the user's state folder."""
    if not (named := os.environ.get("PATCHSTUDY_LEDGER")):
        return platformdirs.user_state_path("patchstudy") / _FILE
    path = Path(named).expanduser()
    return path / _FILE if path.is_dir() else path


def _create(file: Path) -> None:
    """Make an empty ledger, if there is none. SQLite would make one that only this user can write, whatever the umask.

    In a folder that a group shares, the group may write it.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.exists():
        return
    file.touch()
    folder_mode = file.parent.stat().st_mode
    is_open_to_all = folder_mode & stat.S_ISVTX and folder_mode & stat.S_IWOTH  # as /tmp is, which is no group's
    if folder_mode & stat.S_IWGRP and not is_open_to_all:
        with suppress(OSError):  # a file system with no modes, or another process's file
            file.chmod(file.stat().st_mode | stat.S_IRGRP | stat.S_IWGRP)


@contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    """Open the ledger for one transaction, and create it if it is missing. Raises Unavailable."""
    try:
        _create(location())
        with closing(sqlite3.connect(location(), timeout=_WAIT_SECONDS)) as ledger, ledger:
            ledger.executescript(_TABLES)
            yield ledger
    except (sqlite3.Error, OSError) as error:
        raise Unavailable(f"{location()}: {error}") from error


def record(look: Look, stage: str, keys: Collection[str]) -> None:
    """Note that this stage of the look has scored the families with these keys. Raises Unavailable."""
    row = look.run, stage, look.study, look.revision, look.weights or "", look.rehearsal, look.day
    with _opened() as ledger:
        ledger.execute("INSERT OR IGNORE INTO looks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
        [number] = ledger.execute(
            "SELECT id FROM looks "
            "WHERE run = ? AND stage = ? AND study = ? AND revision = ? AND weights = ? AND rehearsal = ? AND day = ?",
            row,
        ).fetchone()
        ledger.executemany("INSERT OR IGNORE INTO families VALUES (?, ?)", ((key, number) for key in keys))


def looks_at(keys: Collection[str]) -> dict[Look, ByStage]:
    """Find each look that has scored any of these keys, oldest first, with those that it scored. Raises Unavailable."""
    wanted = sorted(keys)
    rows = []
    with _opened() as ledger:
        for start in range(0, len(wanted), _KEYS_AT_ONCE):
            some = wanted[start : start + _KEYS_AT_ONCE]
            rows += ledger.execute(
                "SELECT id, run, stage, study, revision, weights, rehearsal, day, group_concat(key) "
                f"FROM families JOIN looks ON look = id WHERE key IN ({', '.join('?' * len(some))}) GROUP BY id",
                some,
            ).fetchall()
    found: dict[Look, ByStage] = {}
    for _, run, stage, study, revision, weights, rehearsal, day, joined_keys in sorted(rows):
        look = Look(run=run, study=study, revision=revision, weights=weights or None, rehearsal=rehearsal, day=day)
        found.setdefault(look, {}).setdefault(stage, set()).update(joined_keys.split(","))
    return found


def stages_of(run: str) -> set[str]:
    """The stages of this run that the ledger has a look for. Raises Unavailable."""
    with _opened() as ledger:
        return {stage for [stage] in ledger.execute("SELECT stage FROM looks WHERE run = ?", [run])}


class Recorder:
    """Writes one look's families as they are scored."""

    def __init__(self, look: Look, families: Mapping[str, Mapping[str, Collection[str]]]) -> None:
        """`families` has, for each stage, the keys to write for each family's name."""
        self.look = look
        self.waiting = {stage: dict(keys) for stage, keys in families.items()}  # those that are not written yet
        self.has_failed = False

    def __call__(self, names: Collection[str]) -> None:
        """Write these families to the ledger, each only once. A failure is said at once, and kept for `disclosures`."""
        for stage, families in self.waiting.items():
            keys = [key for name in names for key in families.pop(name, ())]
            if not keys or self.has_failed:
                continue
            try:
                record(self.look, stage, keys)
            except Unavailable as cause:
                self.has_failed = True
                progress.note(f"Warning: {UNWRITABLE} ({cause}). Make it writable, or set PATCHSTUDY_LEDGER.")

    @property
    def disclosures(self) -> list[Deviation]:
        """What the stamp must say if the ledger could not be written."""
        return [note(UNWRITABLE)] if self.has_failed else []
