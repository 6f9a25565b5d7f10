"""The commands that write a study for the user to edit. Each imports its work when called, to keep `--help` quick."""

from pathlib import Path

from ..errors import Refusal
from . import option


def init(folder: option.NewFolder, *, study: option.BuiltInStudy = "v4") -> Path:
    """Write an editable copy of a built-in study, with its materials.

    Returns the folder, for `study=`.
    """
    from ..kinds import STUDY_KINDS
    from ..pairs.design import BUILT_IN
    from ..pairs.kind import PAIRS
    from ..record.folder import storage
    from . import arguments

    files = STUDY_KINDS[study].gather() if study in STUDY_KINDS else PAIRS.gather(BUILT_IN[study])
    return storage.write_study(arguments.path(folder), {name: file.data for name, file in files.items()})


def amend(run: option.AnyRun, folder: option.AmendedFolder, reason: option.Reason) -> Path:
    """Fork a run's study for editing, keeping its lineage.

    Returns the folder, for `study=`.
    """
    from ..kinds import kind_of
    from ..record.evidence import lineage
    from ..record.folder import storage
    from . import arguments, lookup

    parent = lookup.folder(run)
    kind = kind_of(parent)
    if not kind.marker:
        raise Refusal(f"A {kind.name} run has no study file to amend. Start a new run.")
    folder = arguments.path(folder)
    return storage.write_study(folder, lineage.fork(kind, parent.undamaged(kind), folder, reason))
