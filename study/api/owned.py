"""Writing into a folder that may hold the user's files, or ours after the user has edited them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from patchstudy.analysis.runs.run import sha256

from ..errors import refuse_any
from ..record.folder import storage

MANIFEST = ".patchstudy-files.json"  # the hashes of what we have written in its folder, by name


def write(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Write all of these or, if one would replace something that is not ours, none."""
    hashes = {name: sha256(data) for name, data in files.items()}
    written = _manifest(folder)
    old_and_new = {name: [*written.get(name, []), digest] for name, digest in hashes.items()}
    # A file that already holds the new bytes loses nothing.
    _refuse_foreign(folder, old_and_new)
    # Both versions are ours until all is written, so that an interruption leaves nothing to refuse.
    _note(folder, written | old_and_new)
    for name, data in files.items():
        storage.write(folder / name, data)
    _note(folder, written | {name: [digest] for name, digest in hashes.items()})
    return [folder / name for name in files]


def require_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse now, before any work, what `write` would refuse later."""
    written = _manifest(folder)
    _refuse_foreign(folder, {name: written.get(name, []) for name in names})


def is_tracked(folder: Path) -> bool:
    """Tell whether the folder has a manifest of what we wrote there."""
    return (folder / MANIFEST).exists()


def _refuse_foreign(folder: Path, ours: Mapping[str, Collection[str]]) -> None:
    """Refuse if any of these names is taken by a file that has none of the hashes listed for it."""
    foreign = []
    for name, hashes in ours.items():
        file = folder / name
        if storage.is_taken(file) and not any(storage.as_hashed(file, digest) for digest in hashes):
            foreign.append(name)
    refuse_any(
        f"These files in {folder} are yours, or have been edited since patchstudy wrote them, so nothing was written. "
        "Move them, or give another place with --out:",
        foreign,
    )


def _manifest(folder: Path) -> dict[str, list[str]]:
    """Read the hashes of what we wrote in the folder. A missing or damaged manifest vouches for nothing."""
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        return {name: list(hashes) for name, hashes in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _note(folder: Path, hashes: Mapping[str, list[str]]) -> None:
    """Write the folder's manifest."""
    storage.write(folder / MANIFEST, json.dumps(hashes, indent=1, sort_keys=True).encode())
