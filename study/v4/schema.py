"""The V4 study file. The shipped study.toml explains each key."""

from __future__ import annotations

import re
from collections.abc import Collection
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import xarray as xr
from pydantic import Field, field_validator

from patchstudy.analysis.spec.values import Section

from ..inputs.settings import FIELD, Confirmable
from ..inputs.tables import column_name

_SLOT = re.compile(r"(first|second)(?:_(.+))?")  # first, second, or one with a suffix: first_article

_WITH_ONE_GAP = re.compile(r"[^\[\]]+\[[^\[\]{}]+\][^\[\]]+")  # text, one [gap] with no field in it, and more text


def column_for(field: str, reversal: int) -> str:
    """Name the column of the families file that fills a template's field.

    Under reversal 0, {first} is participant_a and {first_article} is article_a. Reversal 1 exchanges a and b.
    """
    slot = _SLOT.fullmatch(field)
    if not slot:
        return field
    place, stem = slot.groups()
    letters = {"first": "b", "second": "a"} if reversal else {"first": "a", "second": "b"}
    return f"{stem or 'participant'}_{letters[place]}"


class Wording(Section):
    item: str
    candidate: str


class Construction(Section):
    sentence: str = Field(max_length=500)
    answers: dict[str, Literal["first", "second"]]


class Gate(Section):
    fraction: float = Field(gt=0, le=1)


class Site(Section):
    region: str
    layer: int | str

    @field_validator("layer", mode="before")
    @classmethod
    def _block_or_fraction(cls, value: Any) -> Any:
        parts = re.fullmatch(r"(\d+)/([1-9]\d*)", value) if isinstance(value, str) else None
        is_block = type(value) is int and value >= 0
        is_fraction_up_to_one = parts and int(parts[1]) <= int(parts[2])
        if is_block or is_fraction_up_to_one:
            return value
        raise ValueError('give a block\'s number, such as 20, or a fraction in quotes, such as "17/25"')

    def block(self, blocks: int) -> int:
        """Give the site's block, from 0, in a model with so many."""
        return self.layer if isinstance(self.layer, int) else round(Fraction(self.layer) * (blocks - 1))


class Controls(Section):
    lexical: dict[str, str] = Field(min_length=1)
    random_directions: int = Field(ge=1, le=100)


class Ancillary(Section):
    tokens: list[str] = Field(min_length=2, max_length=2)
    counterfactual: list[str] = Field(default_factory=list)


class Seeds(Section):
    split: str
    random: str
    bootstrap: int = Field(ge=0, lt=2**31)
    replicates: int = Field(ge=1_000, le=100_000)


class Study(Confirmable):
    prompt: Wording
    questions: dict[str, str] = Field(min_length=1, max_length=16)
    constructions: dict[str, Construction] = Field(min_length=1, max_length=32)
    gate: Gate
    site: Site
    controls: Controls
    components: dict[str, dict[str, float]] = Field(min_length=1)
    contrasts: dict[str, dict[str, dict[str, float]]] = Field(min_length=1, max_length=512)
    ancillary: Ancillary | None = None
    seeds: Seeds

    @property
    def fields(self) -> list[str]:
        """The columns that the sentences and questions use."""
        templates = [*(construction.sentence for construction in self.constructions.values()), *self.questions.values()]
        fields = [field for template in templates for field in FIELD.findall(template)]
        return list(dict.fromkeys(column_for(field, reversal) for field in fields for reversal in (0, 1)))

    @property
    def columns(self) -> list[str]:
        """What the families file must hold."""
        lexical = self.controls.lexical.values()
        return list(dict.fromkeys(["event", "participant_a", "participant_b", *self.fields, *lexical]))

    @property
    def regions(self) -> list[str]:
        """The fields that every sentence has once, and `end`."""
        by_sentence = [FIELD.findall(construction.sentence) for construction in self.constructions.values()]
        shared = [field for field in by_sentence[0] if all(fields.count(field) == 1 for fields in by_sentence)]
        return [*shared, "end"]

    @property
    def regions_after_gap(self) -> list[str]:
        """The regions that follow the gap in every sentence. Before it, the two conditions' states are the same."""
        leads = [construction.sentence.partition("[")[0] for construction in self.constructions.values()]
        return [region for region in self.regions if not any(f"{{{region}}}" in lead for lead in leads)]

    def answer_sign(self) -> xr.DataArray:
        """Give +1 where the first participant is the right answer and −1 elsewhere, by construction and question."""
        signs = []
        for construction in self.constructions.values():
            signs.append([1 if construction.answers[question] == "first" else -1 for question in self.questions])
        return xr.DataArray(signs, {"construction": list(self.constructions), "question": list(self.questions)})

    def component_weights(self) -> xr.DataArray:
        """Give each component's weights over the questions, scaled so that their absolute values sum to 1."""
        signs = np.array([[part[question] for question in self.questions] for part in self.components.values()], float)
        coords = {"component": [*self.components], "question": [*self.questions]}
        return xr.DataArray(signs / np.abs(signs).sum(axis=1, keepdims=True), coords)

    def weights(self) -> xr.DataArray:
        """Give each contrast's weights by construction and question, scaled so that their absolute values sum to 1."""
        weights = np.array([self._weights(name) for name in self.contrasts])
        coords = {"contrast": [*self.contrasts], "construction": [*self.constructions], "question": [*self.questions]}
        return xr.DataArray(weights / np.abs(weights).sum(axis=(1, 2), keepdims=True), coords)

    def _weights(self, contrast: str) -> np.ndarray:
        """Give one contrast's unscaled weights: its signs over constructions, times its component's over questions."""
        [(component, signs)] = self.contrasts[contrast].items()
        over_questions = [self.components[component].get(name, 0) for name in self.questions]
        return np.outer([signs.get(name, 0) for name in self.constructions], over_questions)

    def problems(self) -> list[str]:
        return [
            *self._template_problems(),
            *self._site_problems(),
            *self._contrast_problems(),
            *self._verdict_problems(),
        ]

    @property
    def is_called_v4(self) -> bool:
        """Whether it bears the protocol's name, and so has the protocol's interval, and no verdicts."""
        return re.sub(r"\W", "", self.name.casefold()) == "v4"

    def _verdict_problems(self) -> list[str]:
        if self.hypotheses and self.is_called_v4:
            return ["V4 forbids binary claims, and gets no verdicts: delete the hypotheses, or give your study a name"]
        problems = self.hypothesis_problems(self.contrasts, ["cross", "cross_minus_lexical", "cross_minus_random"])
        for name, hypothesis in self.hypotheses.items():
            further = [key for key in hypothesis.set_keys if key in hypothesis.optional]
            problems += [f"hypotheses.{name}.{key} is for a study of minimal pairs: delete it" for key in further]
        return problems

    def _template_problems(self) -> list[str]:
        """List what is wrong with the fields and gaps of the prompt, the questions and the sentences."""
        problems = []
        if sorted(FIELD.findall(self.prompt.item)) != ["question", "sentence"]:
            problems.append("prompt.item must hold {sentence} and {question}, once each, and no other field")
        if FIELD.findall(self.prompt.candidate) != ["name"]:
            problems.append("prompt.candidate must hold {name} once, and no other field")
        templates = {f"questions.{name}": text for name, text in self.questions.items()}
        for name, construction in self.constructions.items():
            key = f"constructions.{name}"
            sentence = construction.sentence
            templates[f"{key}.sentence"] = sentence
            if not _WITH_ONE_GAP.fullmatch(sentence):
                problems.append(f"{key}.sentence must mark what the gap removes, once, as in [,]")
            if [field for field in FIELD.findall(sentence) if field in ("first", "second")] != ["first", "second"]:
                problems.append(f"{key}.sentence must mention {{first}} and then {{second}}, once each")
            problems += _mismatch(f"{key}.answers", construction.answers, self.questions, "question")
        for key, template in templates.items():
            fields = FIELD.findall(template)
            has_stray_brace = re.search("[{}]", FIELD.sub("", template))
            if has_stray_brace or any(not field or field != column_name(field) for field in fields):
                problems.append(f"{key}: write each field as a lower-case column name in braces, as in {{event}}")
        return problems

    def _site_problems(self) -> list[str]:
        """List what is wrong with the site, and with the lexical control and ancillary contrast that use it."""
        problems = []
        if self.site.region not in self.regions_after_gap:
            choices = ", ".join(self.regions_after_gap)
            problems.append(f"site.region must follow the gap in every sentence: choose from {choices}")
        for name, construction in self.constructions.items():
            before_site, _, _ = construction.sentence.partition(f"{{{self.site.region}}}")
            if not set(self.controls.lexical) <= set(FIELD.findall(before_site)):
                problems.append(f"controls.lexical must replace a field that comes before the site in {name}")
        if self.ancillary:
            unknown = [name for name in self.ancillary.counterfactual if name not in self.constructions]
            problems += [f"ancillary.counterfactual: {name} is not a construction: delete it" for name in unknown]
        return problems

    def _contrast_problems(self) -> list[str]:
        """List what is wrong with the components and contrasts, such as a contrast that is a mix of earlier ones."""
        problems = []
        for name, signs in self.components.items():
            problems += _mismatch(f"components.{name}", signs, self.questions, "question")
            if name == "E" or not any(signs.values()):
                problems.append(f"components.{name} needs a name other than E, and a weight other than 0")
        earlier: dict[str, np.ndarray] = {}
        for name, contrast in self.contrasts.items():
            if len(contrast) != 1 or not set(contrast) <= set(self.components):
                problems.append(f"contrasts.{name} must use one component, from: {', '.join(self.components)}")
                continue
            [(component, signs)] = contrast.items()
            problems += _mismatch(f"contrasts.{name}.{component}", signs, self.constructions, "construction")
            weights = self._weights(name).ravel()
            if not weights.any():
                problems.append(f"contrasts.{name} has only zero weights: delete it")
            elif np.linalg.matrix_rank(np.array([*earlier.values(), weights])) > len(earlier):
                earlier[name] = weights
            else:
                mix = np.linalg.lstsq(np.array(list(earlier.values())).T, weights)[0]
                others = ", ".join(other for other, share in zip(earlier, mix, strict=True) if abs(share) > 1e-9)
                problems.append(
                    f"contrasts.{name}: these constructions cannot separate it from {others}. "
                    "Delete one of those contrasts, or add a construction"
                )
        return problems


def _mismatch(key: str, given: Collection[str], expected: Collection[str], what: str) -> list[str]:
    """Give a problem for each expected name that a table lacks, and for each name that it should not have."""
    return [
        *(f"{key} has no entry for the {what} {name}: add one" for name in expected if name not in given),
        *(f"{key}.{name} is not a {what}: delete it" for name in given if name not in expected),
    ]
