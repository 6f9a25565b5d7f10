"""Which weights a model's name means. Needs no torch, so a wrong name is refused at once."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import EngineError

_ADAPTER = "adapter_config.json"
_TEXT_FILES, _BINARY_FILES = {".json", ".txt"}, {".safetensors", ".bin", ".model"}


@dataclass(frozen=True)
class Source:
    location: str  # a hub id, a folder's absolute path, or a name for a model in memory
    revision: str  # the hub commit; "sha256:" and a hash of the folder's model files; or "memory:" and a checksum
    requested: str | None = None  # the hub revision that was asked for, if any

    @property
    def is_folder(self) -> bool:
        return self.revision.startswith("sha256:")

    @property
    def in_memory(self) -> bool:
        return self.revision.startswith("memory:")

    @property
    def commit(self) -> str | None:
        return None if self.is_folder or self.in_memory else self.revision


def resolve(name: str, revision: str | None = None) -> Source:
    """Pin a folder to the hash of its files, or a hub id to a commit."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return Source(str(folder.resolve()), _hash_folder(folder))
    if (folder / _ADAPTER).is_file():
        raise adapter_refusal(name)
    if folder.is_dir() or folder.is_absolute() or name.startswith("."):
        raise EngineError(f"{name} is not a model folder: it has no config.json. Check the path.")
    return Source(name, _hub_commit(name, revision), revision)


def adapter_refusal(name: str) -> EngineError:
    """The error for a model with an adapter, which transformers applies only if peft happens to be installed."""
    return EngineError(
        f"{name} holds an adapter, which patchstudy does not apply. Merge it into its base model "
        "(peft's merge_and_unload), save that in a new folder, and give the folder."
    )


@contextmanager
def quiet_hub() -> Iterator[None]:
    """Hide the hub's progress bars, for the length of a `with` block."""
    from huggingface_hub import utils

    were_off = utils.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # if the environment insists on them
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_off:
            utils.enable_progress_bars()


def folder_has(folder: Path, revision: str) -> bool:
    """Whether a folder's model files have this hash, with either line ending: format 1 hashed them as they were."""
    return folder.is_dir() and any(_hash_folder(folder, ending) == revision for ending in (b"\n", b"\r\n"))


def _hash_folder(folder: Path, ending: bytes = b"\n") -> str:
    """Hash a folder's model files. In text files CRLF is read as `ending`, since Git may have changed it."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, sorted(folder.iterdir())):
        if path.suffix in _TEXT_FILES:
            digest.update(path.name.encode() + hashlib.sha256(path.read_bytes().replace(b"\r\n", ending)).digest())
        elif path.suffix in _BINARY_FILES:
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


def _hub_commit(name: str, revision: str | None) -> str:
    """The commit that a revision of a hub model means, or an error that says why it cannot be found."""
    from huggingface_hub import errors, hf_hub_download

    try:
        with quiet_hub():
            return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except errors.HFValidationError:
        raise EngineError(f"{name!r} is neither a folder nor a hub id of the form owner/model.") from None
    except errors.RemoteEntryNotFoundError:
        with suppress(OSError), quiet_hub():
            hf_hub_download(name, _ADAPTER, revision=revision)
            raise adapter_refusal(name) from None
        raise EngineError(
            f"The hub has no config.json for {name}, so it is no transformers model. Check the name."
        ) from None
    except Exception as error:  # the hub's HTTP client has types of its own
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        access = f"accept its licence at https://huggingface.co/{name} and run `hf auth login`"
        if isinstance(cause, errors.GatedRepoError):
            problem = f"{name} is a gated model, and you have no access: {access}."
        elif isinstance(cause, errors.RevisionNotFoundError):
            problem = f"{name} has no revision {revision}. Check it on the hub."
        elif isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            problem = (
                f"The hub gives no access to {name} (HTTP {cause.response.status_code}), and no folder has "
                f"that name. Check the spelling; if the model is gated or private, {access}."
            )
        else:
            problem = (
                f"{name} is not in the local cache and the hub cannot be reached. "
                "Check the spelling, the connection and HF_HUB_OFFLINE, or pass a model folder."
            )
        raise EngineError(problem) from None
