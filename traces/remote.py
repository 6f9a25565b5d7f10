"""A model on an NDIF server. The host and the key are nnsight's own settings."""

from __future__ import annotations

import re
from typing import Any

import nnsight
from huggingface_hub import constants
from nnsight.intervention.backends.remote import RemoteError
from nnsight.modeling import huggingface

from . import kernel
from .checkpoint import Checkpoint
from .job import EngineError

_AGAIN = "Finished jobs are saved, and the same command continues."
# What the server's message matches, the outcome for the history, and the cause with its remedy.
_FAILURES = [
    (r"api.?key|unauthorized|\b40[13] forbidden", "key rejected",
     "The NDIF server rejected your key. Set NDIF_API_KEY to a valid one."),
    (r"timed? ?out|execution.{0,20}exceed", "job timed out",
     f"A job ran past the server's time limit. Lower --batch-size. {_AGAIN}"),
    (r"out of memory", "server out of memory",
     f"The server ran out of memory. Lower --batch-size. {_AGAIN}"),
    (r"provision|hotswap|starting model|(not|to) deploy", "model not deployed",
     "The NDIF server has not deployed {model}, and could not. "
     "`nnsight.status()` lists what it has; docs/remote.md shows how to host your own."),
    (r"failed to send request|actor|unavailable|evicted|submitting request", "server lost",
     f"The NDIF server was lost during a job. {_AGAIN}"),
]  # fmt: skip


class Remote:
    """Runs each kernel function as one job. No weights are loaded here."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.source = source = checkpoint.source
        self.jobs = 0
        nnsight.register(kernel)  # otherwise it travels by name, and the server lacks it
        nnsight.CONFIG.APP.REMOTE_LOGGING = False
        if source.is_folder or constants.HF_HUB_OFFLINE:  # nnsight would ask the hub for its spelling
            huggingface._ID_CACHE[source.location] = source.location  # noqa: SLF001
        self.model = nnsight.TransformersModel(
            source.location,
            task="text-generation",
            revision=source.requested,
            tokenizer=checkpoint.tokenizer,
            attn_implementation="eager",
        )

    @property
    def stems(self) -> dict[Any, Any]:
        return {}  # shared only within a job: keys and values never travel

    def call(self, function: Any, *arguments: Any) -> Any:
        try:
            result = kernel.on_server(self.model, function, arguments)
        except Exception as error:  # sockets, websocket, httpx and pydantic each raise their own
            raise self._explain(error) from error
        self.jobs += 1
        return result

    def _explain(self, error: Exception) -> EngineError:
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

    def hardware(self) -> dict[str, Any]:
        return {"remote_jobs": self.jobs}

    def checksum(self) -> None:
        """A sandbox's weights are stand-ins."""

    def close(self) -> None:
        self.model = None
