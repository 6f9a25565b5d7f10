"""A test of what an edit changes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from patchstudy.traces.job.graph import Receiver
from patchstudy.traces.job.sites import FEATURES

from ..errors import Refusal
from . import dictionaries, parsing
from . import sites as site_names
from .code import Code
from .dictionaries import DictionaryFile
from .edits import STEER, SWAP, Edit, OwnEdit
from .files import Directions, File, VectorFile
from .outcomes import LOG_ODDS, Outcome, OwnOutcome
from .sites import NamedSite
from .subspace import Subspace
from .values import IN_ANY_CASE, ONE_OR_SEVERAL, Value, several

MAX_DOSES, MAX_DOSE = 25, 1e6
MAX_GIVEN, MAX_GENERATED = 200, 100
RANDOM, OTHERS = "random", "others"
_NOT_GIVEN = ("to", "control", "given", "outcome", "generate")  # the keys that a given edit cannot have


class Patch(Value):
    """What an edit changes, such as `Patch("subject@2")` or `Patch(["end@9.9", "end@9.6"], edit="mean")`.

    sites     one or several, which are patched together: REGION@BLOCK, with any .attention, .mlp, .HEAD,
              .neuron.N or .feature.N
    edit      "swap", "zero", "mean", "steer", "noise", "restore", "knockout", or your function(state, donor)
    dose      one or several, for steering or noise
    vector    your own, to steer by, as a file or an array
    keys      for a knockout at a .pattern: the region that it may not attend to, or "bos"
    subspace  "mean", "das", a dict such as {"method": "das", "rank": 2}, or your own directions, as a file or an array
    to        the receivers that alone get the change: "logits", "BLOCK.mlp", or "BLOCK.HEAD.q", .k or .v
    control   "random", a change of the same size, or "others", the same edit of as many other heads
    given     edits that hold in both the patched pass and its baseline: a Patch, "zero:end@9.9", or a list of those
    outcome   "log_odds", "probability", "top1", "kl", "kl_to_donor", or your function(logp, pair), or "mine.py:name"
    generate  how many tokens of the greedy continuation to keep, to look at
    dictionary  for features: one or several folders that SAELens saved, or its RELEASE:ID
    """

    sites: Annotated[tuple[str, ...], ONE_OR_SEVERAL] = ()
    edit: Annotated[Edit, pydantic.PlainValidator(parsing.edit)] = SWAP
    dose: Annotated[tuple[float, ...], ONE_OR_SEVERAL] = Field(default=(), validate_default=True)
    vector: Annotated[VectorFile | None, pydantic.PlainValidator(parsing.vector)] = None
    keys: Annotated[str, pydantic.PlainValidator(parsing.keys)] = ""
    subspace: Annotated[Subspace | Directions | None, pydantic.PlainValidator(parsing.subspace)] = None
    to: Annotated[tuple[str, ...], ONE_OR_SEVERAL] = ()
    control: Annotated[Literal["random", "others"], IN_ANY_CASE] = "random"
    dictionary: Annotated[tuple[DictionaryFile, ...], pydantic.PlainValidator(dictionaries.parsed)] = ()
    given: tuple[Patch, ...] = ()
    outcome: Annotated[Outcome, pydantic.PlainValidator(parsing.outcome)] = LOG_ODDS
    generate: int = Field(default=0, ge=0, le=MAX_GENERATED)

    _spelling: dict[str, list[Any]]  # of the lists as they were given, which a study's hash follows

    def __init__(self, /, sites: Any = (), **keys: Any) -> None:
        keys["sites"] = sites
        super().__init__(**keys)
        self._spelling = {key: list(several(keys[key])) for key in ("sites", "dose", "to") if key in keys}

    @pydantic.field_validator("sites", "to")
    @classmethod
    def _in_one_spelling(cls, texts: tuple[str, ...], info: pydantic.ValidationInfo) -> tuple[str, ...]:
        with parsing.as_a_fault():
            return site_names.tidied(texts) if info.field_name == "sites" else tuple(site_names.receivers(texts))

    @pydantic.field_validator("dose")
    @classmethod
    def _in_order(cls, doses: tuple[float, ...], info: pydantic.ValidationInfo) -> tuple[float, ...]:
        """Each dose once and in order, or else the edit's default."""
        if len(doses) > MAX_DOSES or any(abs(dose) > MAX_DOSE for dose in doses):
            raise ValueError(f"give up to {MAX_DOSES} doses, each between −{MAX_DOSE:,.0f} and {MAX_DOSE:,.0f}")
        if not doses and (default := info.data.get("edit", SWAP).default_dose):
            return (default,)
        return tuple(sorted({dose + 0.0 for dose in doses}))  # adding 0.0 makes −0.0 plain

    @pydantic.field_validator("given", mode="plain")
    @classmethod
    def _as_patches(cls, edits: Any, info: pydantic.ValidationInfo) -> tuple[Patch, ...]:
        """Each once, and in one order, since they may not overlap and so their order means nothing."""
        if len(several(edits)) > MAX_GIVEN:
            raise ValueError(f"give up to {MAX_GIVEN}: one may have many sites")
        patches: list[Patch] = []
        for each in several(edits):
            patch = each if isinstance(each, Patch) else Patch(**parsing.given(each))
            patch = patch.with_dictionary(info.data.get("dictionary", ()))
            if patch not in patches:
                patches.append(patch)
        return tuple(sorted(patches, key=lambda patch: ([site.order for site in patch.named_sites], str(patch))))

    def problems(self) -> Iterator[str]:
        if self.dose and not self.edit.default_dose:
            yield f"dose is for steering or noise, not for {self.edit.noun}: add the edit steer"
        if self.vector and self.edit != STEER:
            yield f"vector is for steering, not for {self.edit.noun}: add the edit steer"
        if bool(self.keys) != self.edit.needs_keys:
            yield "keys: a knockout needs them, and no other edit takes them"
        yield from dict.fromkeys(filter(None, map(self.why_not_at, self.named_sites)))
        if len({site.place.component == "pattern" for site in self.named_sites}) > 1:
            yield "sites: patterns and states have different controls, so make one of the two a given edit or a test"
        if self.control == OTHERS and self.subspace:
            yield "control: a subspace's is a random subspace, so it takes no others"
        for patch in self.given:
            if not patch.sites:
                yield "given: each needs its sites"
            if further := [key for key in _NOT_GIVEN if getattr(patch, key) != Patch.model_fields[key].default]:
                yield f"given: an edit that is given takes no {further[0]}"
            if len(patch.dose) > 1:
                yield "given: each takes one dose"
            if not patch.keys and any(site.place.component == "pattern" for site in patch.named_sites):
                yield "given: a given edit of a pattern must be a knockout"
            if patch.fitted_subspace:
                yield "given: a subspace cannot be fitted for one, so give its directions as a file or an array"
        if len({file.where for file in self._every_dictionary}) < len(self._every_dictionary):
            yield "dictionary: a test and its given edits must have the same one at a site"
        if self.given and all(patch.edit.needs_given for patch in self.given):
            yield "given: a restoration needs another edit to undo"
        if self.given and self.fitted_subspace and self.fitted_subspace.method == "das":
            yield "given: DAS trains with no other edit in force, so use the subspace mean, or your own directions"

    def why_not_at(self, site: NamedSite) -> str:
        """Why it cannot be made in this site's component, or "" if it can."""
        if site.place.component != "pattern":
            return "a knockout is made at a pattern, such as end@9.9.pattern" if self.edit.needs_keys else ""
        if self.subspace or self.to:
            return "a pattern is no state, so it has no subspace and no receivers"
        return "" if self.edit.of_patterns else "a pattern can be swapped, restored or knocked out, and no more"

    @property
    def is_named(self) -> bool:
        """Whether it says where, and so can be made. A map's does not, nor does one that leaves that to `confirm`."""
        return bool(self.sites)

    @property
    def named_sites(self) -> list[NamedSite]:
        """Its sites, with one for each block of a range, in the order in which a forward reaches them."""
        sites = site_names.in_order(self.sites)
        if not self.dictionary:
            return sites
        bound = {file.place.point: file.place.dictionary for file in self.dictionary}
        return [replace(site, place=replace(site.place, dictionary=bound.get(site.place.point))) for site in sites]

    @property
    def feature_sites(self) -> list[NamedSite]:
        return [site for site in self.named_sites if site.place.component in FEATURES]

    @property
    def _every_dictionary(self) -> list[DictionaryFile]:
        return list(dict.fromkeys(file for patch in (self, *self.given) for file in patch.dictionary))

    @property
    def used_dictionaries(self) -> list[DictionaryFile]:
        """Those that it and its given edits use. Refuses a feature that has none."""
        used = []
        for patch in (self, *self.given):
            by_point = {file.place.point: file for file in patch.dictionary}
            for site in patch.feature_sites:
                if site.place.point not in by_point:
                    has = "".join(f" {file.name} is of {file.where}." for file in patch.dictionary)
                    raise Refusal(f"{site} has no dictionary.{has} Add --dictionary FOLDER, or that key.")
                used.append(by_point[site.place.point])
        return list(dict.fromkeys(used))

    def with_dictionary(self, files: tuple[DictionaryFile, ...]) -> Patch:
        """With a study's dictionaries, if it needs some and has none."""
        lacks_one = any(patch.feature_sites and not patch.dictionary for patch in (self, *self.given))
        return self.replace(dictionary=files) if files and lacks_one and not self.dictionary else self

    @property
    def regions(self) -> list[str]:
        return list(dict.fromkeys(site.region for site in self.named_sites))

    @property
    def given_regions(self) -> list[str]:
        return list(dict.fromkeys(region for patch in self.given for region in patch.regions))

    @property
    def receivers(self) -> tuple[Receiver, ...]:
        return site_names.receivers_in_order(self.to)

    @property
    def fitted_subspace(self) -> Subspace | None:
        return self.subspace if isinstance(self.subspace, Subspace) else None

    @property
    def needs_source(self) -> bool:
        """As its edit's, but that the user's own vector takes the place of a source, and of the means."""
        return self.edit.needs_source and not self.vector

    @property
    def needs_means(self) -> bool:
        return self.edit.needs_means and not self.vector

    @property
    def needs_a_fit(self) -> bool:
        return any(patch.needs_means for patch in (self, *self.given)) or self.fitted_subspace is not None

    @property
    def steers_by_mean_difference(self) -> bool:
        return self.edit == STEER and not self.vector

    @property
    def uses_mean_difference(self) -> bool:
        """Whether it or a given edit steers by that, or it is confined to the mean direction."""
        steers = any(patch.steers_by_mean_difference for patch in (self, *self.given))
        return steers or (self.fitted_subspace is not None and self.fitted_subspace.method == "mean")

    @property
    def files(self) -> list[File]:
        """Those that it and its given edits name, with any functions of the user's."""
        own = [self.subspace, self.vector, *self.dictionary, *self._own_code.values()]
        return [*(each for each in own if isinstance(each, File)), *(f for patch in self.given for f in patch.files)]

    @property
    def _own_code(self) -> dict[str, Code]:
        named = {"edit": self.edit, "outcome": self.outcome}
        return {key: each.code for key, each in named.items() if isinstance(each, OwnEdit | OwnOutcome)}

    def frozen(self) -> Patch:
        """As a run keeps it, with only the source of any functions. Refuses one that has none."""
        changes: dict[str, Any] = {key: code.frozen() for key, code in self._own_code.items()}
        if self.given:
            changes["given"] = [patch.frozen() for patch in self.given]
        return self.replace(**changes) if changes else self

    def as_written(self) -> dict[str, Any]:
        keys: dict[str, Any] = dict(self._spelling)
        keys |= {key: str(value) for key, value in self.set_keys.items() if key in ("edit", "control", "outcome")}
        if isinstance(self.subspace, Subspace):
            keys["subspace"] = self.subspace.model_dump(exclude_unset=True)
        further = {
            "subspace": isinstance(self.subspace, File) and self.subspace.name,
            "vector": self.vector and self.vector.name,
            "keys": self.keys,
            "dictionary": [file.name for file in self.dictionary],
            "given": [patch.as_written() for patch in self.given],
            "generate": self.generate,
        }
        return keys | {key: value for key, value in further.items() if value}

    @property
    def request(self) -> dict[str, Any]:
        keys = {
            "edit": "" if self.edit == SWAP else str(self.edit),
            "dose": list(self.dose),
            "vector": self.vector and self.vector.request,
            "keys": self.keys,
            "subspace": self.subspace and self.subspace.request,
            "to": list(self.to),
            "control": "" if self.control == RANDOM else self.control,
            "dictionary": [file.request for file in self.dictionary],
            "given": [patch.request for patch in self.given],
            "outcome": "" if self.outcome == LOG_ODDS else str(self.outcome),
            "generate": self.generate,
            **{key: code.request for key, code in self._own_code.items()},
        }
        return {"sites": list(self.sites)} | {key: value for key, value in keys.items() if value}

    @property
    def attrs(self) -> dict[str, Any]:
        keys = {
            "sites": self.where,
            "edit": "" if self.edit == SWAP else str(self.edit),
            "to": self.path,
            "vector": self.vector and self.vector.name,
            "vector_sha256": self.vector and self.vector.sha256,
            "keys": self.keys,
            "control": "" if self.control == RANDOM else self.control,
            "given": self.background,
            "outcome": "" if self.outcome == LOG_ODDS else str(self.outcome),
            **dictionaries.as_attrs(tuple(self._every_dictionary)),
            **{f"{key}_sha256": code.request["sha256"] for key, code in self._own_code.items()},
        }
        return {key: value for key, value in keys.items() if value} | (self.subspace.attrs if self.subspace else {})

    @property
    def where(self) -> str:
        """Its sites as text, as in "end@7.3 + end@7.9"."""
        return " + ".join(self.sites)

    @property
    def path(self) -> str:
        """Its receivers as text, as in "9.9.q + logits"."""
        return " + ".join(self.to)

    @property
    def background(self) -> str:
        """Its given edits as text, as in "zero ablation in end@9.6 + end@9.9"."""
        sites_by_edit: dict[str, list[str]] = {}
        for patch in self.given:
            sites_by_edit.setdefault(str(patch.replace(sites=())), []).extend(patch.sites)
        return " and ".join(f"{edit} in {' + '.join(sites)}" for edit, sites in sites_by_edit.items())

    @property
    def how(self) -> str:
        """What follows its sites in a heading, as in ", by zero ablation, to logits". A plain swap has nothing."""
        clauses = {
            "by": "" if self.edit == SWAP else self.edit.noun,
            "of the keys": self.keys,
            "to": self.path,
            "with": self.subspace,
            "given": self.background,
            "measured by": "" if self.outcome == LOG_ODDS else self.outcome.label,
        }
        return "".join(f", {word} {what}" for word, what in clauses.items() if what)

    def __str__(self) -> str:
        where = f" at {self.where}" if self.sites else ""
        clauses = {
            "by {}": self.vector,
            "of the keys {}": self.keys,
            "to {} alone": self.path,
            "within {}": self.subspace,
            "given {}": self.background,
            "measured by {}": "" if self.outcome == LOG_ODDS else self.outcome.label,
        }
        further = "".join(f", {clause.format(what)}" for clause, what in clauses.items() if what)
        return f"{self.edit.at(self.dose)}{',' if self.dose and where else ''}{where}{further}"
