"""The ledger: each look that this user has taken at any family, whether or not its run still exists.

It is one SQLite file in the user's state folder. It holds hashes, run ids and dates, and no text of the user's.
"""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path

import platformdirs

from patchstudy.analysis.deviations import Deviation, note
from patchstudy.analysis.runs.history import now

UNREADABLE = "The ledger of earlier looks could not be read, so only this run's lineage and neighbours were searched"
UNWRITABLE = "The ledger of looks could not be written, so a later run elsewhere will not learn of this one"
_FILE = "ledger.sqlite"
_WAIT_SECONDS = 20  # for another process to finish writing
_TABLES = """
CREATE TABLE IF NOT EXISTS looks (
    id INTEGER PRIMARY KEY, run TEXT, stage TEXT, study TEXT, revision TEXT, weights TEXT, rehearsal INTEGER, day TEXT,
    UNIQUE (run, stage, study, revision, weights, rehearsal, day)
);
CREATE TABLE IF NOT EXISTS families (key TEXT, look INTEGER, PRIMARY KEY (key, look)) WITHOUT ROWID;
"""


class Unavailable(Exception):
    """The ledger cannot be used. That is disclosed, and stops nothing."""


@dataclass(frozen=True)
class Look:
    """One stage of one run, on one model."""

    run: str  # its id, or nothing for a notebook's look
    stage: str
    study: str  # the hash of what it tests
    revision: str
    weights: str  # their checksum, or nothing if that is not known
    rehearsal: bool
    day: str = field(default_factory=lambda: now()[:10])


def location() -> Path:
    """The ledger's file: the one that PATCHSTUDY_LEDGER names, or else the one in the user's state folder."""
    if not (named := os.environ.get("PATCHSTUDY_LEDGER")):
        return platformdirs.user_state_path("patchstudy") / _FILE
    path = Path(named).expanduser()
    return path / _FILE if path.is_dir() else path


@contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    """Open the ledger for one transaction, and create it if it is missing. Raises Unavailable."""
    try:
        location().parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(location(), timeout=_WAIT_SECONDS)) as ledger, ledger:
            ledger.executescript(_TABLES)
            yield ledger
    except (sqlite3.Error, OSError) as error:
        raise Unavailable from error


def record(look: Look, keys: Collection[str]) -> None:
    """Note that the look has scored the families with these keys. Raises Unavailable."""
    with _opened() as ledger:
        # The update changes nothing. It makes SQLite return the id of a look that is there already.
        [number] = ledger.execute(
            "INSERT INTO looks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET day = day RETURNING id",
            astuple(look),
        ).fetchone()
        ledger.executemany("INSERT OR IGNORE INTO families VALUES (?, ?)", ((key, number) for key in keys))


def looks_at(keys: Collection[str]) -> dict[Look, set[str]]:
    """Find each look that has scored any of these keys, oldest first, with the keys it scored. Raises Unavailable."""
    with _opened() as ledger:
        rows = ledger.execute(
            "SELECT run, stage, study, revision, weights, rehearsal, day, group_concat(key) "
            "FROM families JOIN looks ON look = id WHERE key IN (SELECT value FROM json_each(?)) GROUP BY id",
            [json.dumps(list(keys))],
        ).fetchall()
    return {Look(*fields): set(joined_keys.split(",")) for *fields, joined_keys in rows}


class Recorder:
    """Writes one look's families as they are scored."""

    def __init__(self, look: Look, families: Mapping[str, Collection[str]]) -> None:
        """`families` has the keys of each that may be scored, by its name."""
        self.look = look
        self.waiting = dict(families)  # those that have not been written yet
        self.has_failed = False

    def __call__(self, names: Collection[str]) -> None:
        """Write these families to the ledger, each only once. A failure is kept for `disclosures`."""
        keys = [key for name in names for key in self.waiting.pop(name, ())]
        if not keys or self.has_failed:
            return
        try:
            record(self.look, keys)
        except Unavailable:
            self.has_failed = True

    @property
    def disclosures(self) -> list[Deviation]:
        """What the stamp must say if the ledger could not be written."""
        return [note(UNWRITABLE)] if self.has_failed else []
