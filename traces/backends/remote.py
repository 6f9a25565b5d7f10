"""A model on an NDIF server. The host and the key are nnsight's own settings."""

from __future__ import annotations

import json
import re
import urllib.request
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import nnsight
from huggingface_hub import HfApi
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError
from nnsight.modeling import huggingface

from .. import kernel, probe_kernel
from ..errors import OUT_OF_MEMORY, TIMED_OUT, EngineError
from ..models.checkpoint import Checkpoint

_AGAIN = "Finished jobs are saved, and the same command continues."
# What the server's message matches, the outcome for the history, and the cause with its remedy.
_FAILURES = [
    (r"api.?key|unauthorized|\b40[13] forbidden", "key rejected",
     "The NDIF server rejected your key. Set NDIF_API_KEY to a valid one."),
    (r"(nnsight|python) version", "client too old",
     "The NDIF server needs a later nnsight or Python than this one. Upgrade that, and run the same command again."),
    (r"runner (socket|process)", "server lost",
     f"The NDIF server could not start a sandbox for the job, as when it is overloaded. {_AGAIN}"),
    (r"timed? ?out|execution.{0,20}exceed", TIMED_OUT,
     f"A job ran past the server's time limit. Use a server that allows longer, or --local. {_AGAIN}"),
    (OUT_OF_MEMORY, "server out of memory",
     f"The server ran out of memory. Try when it is less busy, or use another, or --local. {_AGAIN}"),
    (r"provision|hotswap|starting model|(not|to) deploy", "model not deployed",
     "The NDIF server has not deployed {model}, and could not. "
     "`nnsight.status()` lists what it has; docs/remote.md shows how to host your own."),
    (r"failed to send request|actor|unavailable|evicted|submitting request", "server lost",
     f"The NDIF server was lost during a job. {_AGAIN}"),
]  # fmt: skip


class _Watched(RemoteBackend):
    """Tells `waiting` what the server says while a job waits, and None once it runs."""

    waiting: Callable[[str | None], None]

    def note(self, response: Any) -> bool:
        if response.status != "LOG":
            is_waiting = response.status in ("QUEUED", "PROVISIONING", "DEPLOYING")
            self.waiting(response.description or "Queued." if is_waiting else None)
        return bool(super().note(response))


class Remote:
    """Runs each kernel function as one job. No weights are loaded here."""

    is_remote = True
    holds_weights = False

    def __init__(self, checkpoint: Checkpoint, waiting: Callable[[str | None], None]) -> None:
        source = checkpoint.source
        self.source = source
        self.waiting = waiting
        self.jobs = 0
        nnsight.register("patchstudy.traces")  # otherwise its functions travel by name, and the server lacks them
        nnsight.CONFIG.APP.REMOTE_LOGGING = False
        name = source.location if source.is_folder else _hub_spelling(source.location)
        huggingface._ID_CACHE[source.location] = name  # noqa: SLF001
        self.model = nnsight.TransformersModel(
            source.location,
            task="text-generation",
            revision=source.commit,
            tokenizer=checkpoint.tokenizer,
            attn_implementation="eager",
        )
        self._choose_revision(name)

    def _choose_revision(self, name: str) -> None:
        """Use a deployment that has our commit, or else ask for the revision as it was requested.

        A deployment is known by the revision as it was spelled, so one commit can have several.
        """
        source = self.source
        deployed = [] if source.is_folder else _deployed(name)
        if source.requested not in deployed:
            for spelling in deployed:
                self.model.revision = spelling
                if spelling == source.revision or self.call(probe_kernel.commit_of, name, spelling) == source.revision:
                    return
        self.model.revision = source.requested

    @property
    def revision(self) -> str | None:
        return self.model.revision

    @property
    def stems(self) -> dict[Any, Any]:
        return {}  # shared only within a job: keys and values never travel

    def call(self, function: Any, *arguments: Any) -> Any:
        try:
            backend = _Watched(self.model.to_model_key(), env=self.model._remoteable_get_env())  # noqa: SLF001
            backend.waiting = self.waiting
            result = kernel.on_server(self.model, backend, function, arguments)
        except Exception as error:  # sockets, websocket, httpx and pydantic each raise their own
            raise self._explain(error) from error
        self.jobs += 1
        return result

    def _explain(self, error: Exception) -> EngineError:
        """Turn a failed job's error into one that names the cause and the remedy, and never shows the key."""
        settings = nnsight.CONFIG.API
        # A traceback from the server names files and code; only its last line is the cause.
        said = str(error).strip()
        said = (said.split("\n")[-1] if "Traceback" in said else " ".join(said.split())) or type(error).__name__
        said = said.replace(settings.APIKEY, "(your key)") if settings.APIKEY else said
        if isinstance(error, RemoteError) or getattr(error, "status_code", None) in (401, 403):
            for pattern, outcome, message in _FAILURES:
                if re.search(pattern, said, re.IGNORECASE):
                    return EngineError(f"{message.format(model=self.source.location)} It said: {said:.300}", outcome)
            return EngineError(f"The job failed on the NDIF server: {said:.300}. {_AGAIN}", "server error")
        if self.jobs:
            return EngineError(f"The NDIF server was lost during a job ({said:.100}). {_AGAIN}", "server lost")
        return EngineError(
            f"No NDIF server answers at {settings.HOST} ({said:.100}). Check NDIF_HOST, and that the server is up.",
            "server down",
        )

    def in_float64(self) -> AbstractContextManager[None]:
        raise EngineError("A server runs a model only in the precision that it was deployed with.")

    def with_shortcuts(self) -> AbstractContextManager[dict[str, Any]]:
        return nullcontext({})

    def products(self, earlier: str | None = None) -> str:
        return "plain"

    def hardware(self) -> dict[str, Any]:
        return {"remote_jobs": self.jobs}

    def free_memory(self) -> None:
        """A server does not say."""

    def fingerprint(self) -> None:
        """There is none, since a sandbox's weights are stand-ins."""

    def close(self) -> None:
        self.model = None


def _hub_spelling(name: str) -> str:
    """A model's full name, by which servers know it. Without the hub, the name as it was typed must do."""
    with suppress(Exception):
        return str(HfApi().model_info(name).id)
    return name


def _deployed(name: str) -> list[str | None]:
    """The revisions under which the server has this model. If it does not say, the first job will tell why."""
    with (
        suppress(OSError, ValueError),
        urllib.request.urlopen(f"{nnsight.CONFIG.API.HOST}/status", timeout=30) as reply,
    ):
        deployments = json.load(reply).get("deployments", {}).values()
        held = [each for each in deployments if each.get("deployment_level") in ("HOT", "WARM")]
        return [each.get("revision") for each in held if each.get("repo_id") == name]
    return []
