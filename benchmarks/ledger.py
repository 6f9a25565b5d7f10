"""How long the ledger takes to search and to add to, once it holds 100,000 looks."""

import hashlib
import os
import sqlite3
import tempfile
import time
from contextlib import closing

from patchstudy.study.record.evidence import ledger

LOOKS, KEYS = 100_000, 96  # a look at 24 pairs has so many keys. Here it shares them with nine others.


def keys_of(number: int) -> list[str]:
    return [hashlib.sha256(f"{number // 10} {key}".encode()).hexdigest()[:16] for key in range(KEYS)]


def look(number: int) -> ledger.Look:
    digest = hashlib.sha256(str(number).encode()).hexdigest()
    return ledger.Look(digest, "confirmation", digest, digest[:40], digest, False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PATCHSTUDY_LEDGER"] = folder
        ledger.record(look(0), keys_of(0))
        with closing(sqlite3.connect(ledger.location())) as filled, filled:  # in one transaction, to fill it quickly
            numbers = range(1, LOOKS)
            looks = ((number + 1, *vars(look(number)).values()) for number in numbers)
            filled.executemany("INSERT INTO looks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", looks)
            keys = sorted((key, number + 1) for number in numbers for key in keys_of(number))
            filled.executemany("INSERT INTO families VALUES (?, ?)", keys)
        start = time.perf_counter()
        found = ledger.looks_at(keys_of(5_000))
        searched = time.perf_counter()
        ledger.record(look(LOOKS), keys_of(LOOKS))
        added = time.perf_counter()
        print(f"{LOOKS:,} looks take {ledger.location().stat().st_size / 1e6:.0f} MB.")
        print(f"Finding {len(found)} took {1e3 * (searched - start):.1f} ms.")
        print(f"Adding one took {1e3 * (added - searched):.1f} ms.")
