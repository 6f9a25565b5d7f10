"""A sparse dictionary, as SAELens 6 saves one. A run keeps its *card*: its settings, its place and its hash."""

from __future__ import annotations

import hashlib
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import platformdirs
import pydantic

from patchstudy.traces.job.sites import Dictionary, Site

from ..errors import Refusal
from .files import File, read_bytes
from .values import several

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_HOOK = re.compile(
    r"blocks\.(?P<block>\d+)\.hook_(?P<part>resid_pre|resid_post|mlp_out|attn_out)"
    r"|(?:\w+\.)+(?:h|layers)\.(?P<module>\d+)"  # a block of a transformers model
)
_COMPONENTS = {"mlp_out": "mlp.feature", "attn_out": "attention.feature"}
_RELEASED = re.compile(r"(?P<release>[\w./-]{2,}):(?P<id>[\w./-]+)")


class _Loading(pydantic.BaseModel):
    center_writing_weights: bool = False


class _Metadata(_Loading):
    hook_name: str
    hook_head_index: None = None
    model_from_pretrained_kwargs: _Loading | None = None


class _Config(pydantic.BaseModel, extra="forbid"):
    """Every setting of cfg.json that is implemented, with its possible values."""

    metadata: _Metadata
    architecture: Literal["standard", "topk", "jumprelu"]
    d_in: pydantic.PositiveInt
    d_sae: pydantic.PositiveInt
    dtype: str = ""
    device: str = ""
    apply_b_dec_to_input: bool = True
    normalize_activations: Literal["none"] = "none"
    reshape_activations: Literal["none"] = "none"
    k: pydantic.PositiveInt | None = None
    rescale_acts_by_decoder_norm: bool = False

    @pydantic.model_validator(mode="after")
    def _top_k_has_its_own(self) -> _Config:
        is_top_k = self.architecture == "topk"
        if is_top_k != bool(self.k) or (self.k or 0) > self.d_sae or self.rescale_acts_by_decoder_norm > is_top_k:
            raise ValueError("only topk takes k, of at most d_sae, and rescale_acts_by_decoder_norm")
        return self


class Card(pydantic.BaseModel):
    file: str  # of the weights
    sha256: str
    layer: int
    component: str
    width: int
    size: int
    top_k: int
    scales_by_norms: bool
    subtracts_bias: bool
    is_centred: bool


@dataclass(frozen=True)
class DictionaryFile(File):
    """A dictionary's card."""

    layer: int
    component: str
    size: int

    @classmethod
    def of(cls, name: str, data: bytes) -> DictionaryFile:
        try:
            card = Card.model_validate_json(data)
        except pydantic.ValidationError:
            raise Refusal(f"{name} is no dictionary. Give the folder that holds {CONFIG} and {WEIGHTS}.") from None
        return cls(hashlib.sha256(data).hexdigest(), name, data, card.layer, card.component, card.size)

    @cached_property
    def card(self) -> Card:
        return Card.model_validate_json(self.data)

    @cached_property
    def place(self) -> Site:
        """All its features. One that a result only names has no weights there."""
        settings = self.card.model_dump(exclude={"layer", "component", "width"}) if self.data else {}
        return Site(self.layer, (), self.component, dictionary=Dictionary(**settings) if settings else None)

    @property
    def where(self) -> str:
        return f"{self.layer}.{self.component}"

    @property
    def request(self) -> dict[str, Any]:
        keys = {"file": self.name, "sha256": self.sha256}
        return keys | {"layer": self.layer, "component": self.component, "size": self.size}

    def require_unchanged(self) -> None:
        path = Path(self.card.file)
        if not path.is_file():
            raise Refusal(f"The dictionary {self.name} is no longer in {path.parent}. Put it back, or link it there.")
        if _sha256(path) != self.card.sha256:
            raise Refusal(f"{path} has changed since it was frozen. Restore it, or start a new run with the new one.")


def parsed(given: Any) -> tuple[DictionaryFile, ...]:
    """The key `dictionary`: each once, in the order in which a forward reaches them."""
    files = sorted(set(map(_one, several(given))), key=lambda file: file.place.point)
    if len({file.where for file in files}) < len(files):
        raise ValueError("two are of the same site, so a feature's number would be unclear: give one")
    return tuple(files)


def as_attrs(files: tuple[DictionaryFile, ...]) -> dict[str, str]:
    if not files:
        return {}
    return {
        "dictionary": " + ".join(file.name for file in files),
        "dictionary_sha256": " + ".join(file.sha256 for file in files),
    }


def _one(given: Any) -> DictionaryFile:
    if isinstance(given, DictionaryFile):
        return given
    path = Path(str(given)).expanduser()
    if not path.exists() and (parts := _RELEASED.fullmatch(str(given).strip())):
        path = _fetched(parts["release"], parts["id"])
    return DictionaryFile.of(path.absolute().name, card_of(path) if path.is_dir() else read_bytes(path))


def _fetched(release: str, name: str) -> Path:
    """Have SAELens fetch one of its dictionaries and save it, once, in the user's cache. Gives the folder."""
    digest = hashlib.sha256(f"{release}:{name}".encode()).hexdigest()
    plain = re.sub(r"[^\w.-]", "-", f"{release}-{name}")
    folder = platformdirs.user_cache_path("patchstudy") / "dictionaries" / f"{plain:.120}-{digest:.8}"
    if folder.exists():
        return folder
    try:
        from sae_lens import SAE
    except ImportError:
        raise Refusal(
            f"{release}:{name} is no folder, and to fetch it needs SAELens. Install patchstudy[dictionaries]."
        ) from None
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that half a dictionary is never taken for one
        try:
            SAE.from_pretrained(release, name).save_model(Path(scratch, "saved"))
        except Exception as error:  # SAELens and the hub raise many types
            raise Refusal(f"SAELens could not fetch {release}:{name}: {error!s:.300}") from error
        Path(scratch, "saved").rename(folder)
    return folder


def card_of(folder: Path) -> bytes:
    """The card of the dictionary in a folder. Refuses any setting or weight that is not implemented."""
    config, weights = _config(folder), (folder / WEIGHTS).resolve()
    _require_weights(weights, config)
    metadata = config.metadata
    parts = _HOOK.fullmatch(metadata.hook_name)
    layer = int(parts["block"] or parts["module"]) - (parts["part"] == "resid_pre") if parts else -1
    if not parts or layer < 0:
        raise Refusal(
            f"{folder} is a dictionary of {metadata.hook_name!r:.60}, which is no site here. "
            "Use one of a block's output, or of what its attention or its MLP adds."
        )
    card = Card(
        file=str(weights),
        sha256=_sha256(weights),
        layer=layer,
        component=_COMPONENTS.get(parts["part"], "feature"),
        width=config.d_in,
        size=config.d_sae,
        top_k=config.k or 0,
        scales_by_norms=config.rescale_acts_by_decoder_norm,
        subtracts_bias=config.apply_b_dec_to_input,
        is_centred=any(
            each.center_writing_weights for each in (metadata, metadata.model_from_pretrained_kwargs) if each
        ),
    )
    return card.model_dump_json(indent=1).encode()


def _config(folder: Path) -> _Config:
    try:
        return _Config.model_validate_json(read_bytes(folder / CONFIG).removeprefix(b"\xef\xbb\xbf"))
    except pydantic.ValidationError as error:
        faults = error.errors()
    if any(fault["loc"] == ("metadata",) for fault in faults):
        raise Refusal(
            f"{folder} is not as SAELens 6 saves a dictionary. Load it there and call save_model, or give RELEASE:ID."
        )
    key = ".".join(map(str, faults[0]["loc"]))
    problem = "that setting is not implemented" if faults[0]["type"] == "extra_forbidden" else faults[0]["msg"]
    raise Refusal(f"{folder / CONFIG} cannot be used: {key!s:.60}{': ' * bool(key)}{problem}.")


def _require_weights(path: Path, config: _Config) -> None:
    import safetensors

    width, size = config.d_in, config.d_sae
    expected = {"W_enc": [width, size], "W_dec": [size, width], "b_enc": [size], "b_dec": [width]}
    expected |= {"threshold": [size]} if config.architecture == "jumprelu" else {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            found = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise Refusal(f"{path} cannot be read ({error!s:.100}). Save the dictionary again.") from None
    if found != expected:
        raise Refusal(f"{path} holds {found!s:.300}, where its {CONFIG} means {expected}. Save the dictionary again.")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
