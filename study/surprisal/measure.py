"""Every text, word by word. Texts that begin alike are scored together, so a tree computes their start once."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.formats import SURPRISAL_FORMAT_VERSION
from patchstudy.analysis.surprisal import layout, measures
from patchstudy.traces.job.prompts import Prompt
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Survey

from ..measure.cells import Cells
from ..measure.scorer import Scorer
from . import prompts
from .design import Design
from .prompts import Reading
from .text import Items, Suite

JOB_TOKENS = 192  # more make larger products, which are faster, but attention grows as their square
Tokens = tuple[int, ...]


@dataclass(frozen=True)
class _Window:
    """As much of a text as one forward reads."""

    text: Tokens
    tokens: Tokens
    start: int  # the index of the token before the first that no earlier window has scored


class _Scored:
    """One text's values at each boundary between its tokens, from before the first to after the last."""

    @np.errstate(invalid="ignore")  # nothing is known before the first token, and some processors warn of its NaN
    def __init__(self, reading: Reading, survey: np.ndarray, starts_a_word: np.ndarray) -> None:
        """`survey` has a row of `SURVEYED` after each token. `starts_a_word` says that of each in the vocabulary."""
        following, word_start, other, end, entropy = np.insert(survey, 0, np.nan, axis=0).T
        self.surprisal, self.entropy = -following[:-1], entropy
        marks_words = starts_a_word.any()  # or else the tokenizer needs no correction
        is_boundary = np.append(starts_a_word[[*reading.tokens]], True) & marks_words
        boundary = np.logaddexp(word_start, end)  # the log-probability that a word ends here
        self.ending = np.where(is_boundary, boundary, 0)
        if reading.has_end and marks_words:  # the end of the text is a boundary, and nothing follows it
            self.ending[-2:] = boundary[-2], 0
        self.opening = self.ending.copy()
        first = reading.words[0]
        if marks_words and not is_boundary[first]:
            # `other` has the end of the text already. The reference package counts it twice, and so do we, to agree.
            self.opening[first] = np.logaddexp(other, end)[first]

    def between(self, bounds: Sequence[int], ends_a_word: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The surprisal of the tokens between each bound and the next: as it is, and corrected for where words end."""
        plain = np.add.reduceat(self.surprisal[: bounds[-1]], bounds[:-1])
        ending = self.ending[bounds[1:]] if ends_a_word else 0
        return plain, plain + self.opening[bounds[:-1]] - ending


def words(design: Design, scorer: Scorer) -> xr.Dataset:
    """Score every word, and add whatever the items' layout gives: costs, regions or accuracy."""
    items, checkpoint = design.items, scorer.checkpoint
    readings = prompts.build(design, checkpoint)
    surveys = _surveys(design, scorer, readings)
    starts_a_word = checkpoint.token_classes[:, 0].numpy()

    def scored(number: int) -> _Scored:
        return _Scored(readings[number], surveys[readings[number].tokens], starts_a_word)

    found = _by_word(design, scorer, readings, scored)
    if items.pairs:
        found = found.merge(_pairs(items, readings, scored))
    if items.suite:
        found = found.assign(_suite(items, items.suite, readings, scored))
    if items.judged:
        found = found.assign(_judged(design, readings, scored))
    found.attrs = {
        "result": "surprisal",
        "title": "Surprisal",
        "format_version": SURPRISAL_FORMAT_VERSION,
        **conventions(design, scorer),
    }
    if items.suite:
        found.attrs["metric"] = items.suite.metric
    found = layout.with_grid(found.assign(measures.summarise(found)))
    return layout.along_model(found, scorer.model.name)


def _by_word(design: Design, scorer: Scorer, readings: list[Reading], scored: Callable[[int], _Scored]) -> xr.Dataset:
    """Each word with its values and the file's own columns, and how the texts were read."""
    texts = design.items.texts
    values = np.hstack([_word_values(reading, scored(number)) for number, reading in enumerate(readings)])
    cut = [text.name for text, reading in zip(texts, readings, strict=True) if reading.is_cut]
    window, stride = design.window(scorer.checkpoint)
    variables = layout.variables(
        **dict(zip(layout.WORD_VALUES, values, strict=True)),
        window=window,
        stride=stride,
        windowed_texts=sum(len(reading.tokens) > window for reading in readings),
        cut_texts=", ".join(dict.fromkeys(cut)),
        revision=scorer.model.source.revision,
    )
    return layout.of_words([text.sentence.words for text in texts], _file_columns(design.items)).assign(variables)


def _judged(design: Design, readings: list[Reading], scored: Callable[[int], _Scored]) -> xr.Dataset:
    """Which texts are a good and a bad sentence of one pair, and in which paradigm."""
    paradigms = [paradigm for paradigm, _, _ in design.items.judged]
    pairs = [[good, bad] for _, good, bad in design.items.judged]
    found = layout.variables(judged_paradigm=paradigms, judged_text=pairs)
    if design.choices["bos"]:
        return found
    totals = [_judged_without_bos(readings, scored, pair) for pair in pairs]
    return found.assign(layout.variables(judged_surprisal=totals))


def conventions(design: Design, scorer: Scorer) -> dict[str, Any]:
    """A result's attributes that say how its texts were opened, and how its intervals are made."""
    tokenizer, lead = scorer.checkpoint.tokenizer, prompts.leading_tokens(design, scorer.checkpoint)
    found = {
        "units": "nats",
        "bos": tokenizer.convert_ids_to_tokens(lead[0]) if lead else "none",
        "leading_space": "yes" if design.choices["leading_space"] else "no",
        **design.interval_rule.attrs,
    }
    if lead and tokenizer.bos_token_id is None:
        text = f"{scorer.model.name} has no BOS, so its end-of-text token {found['bos']} leads each text"
        found |= deviations.as_attrs([deviations.note(text)])
    return found


def _judged_without_bos(readings: list[Reading], scored: Callable[[int], _Scored], pair: list[int]) -> list[float]:
    """Each sentence's surprisal after its first token. Sentences whose first tokens differ cannot be compared."""
    if len({readings[number].tokens[0] for number in pair}) > 1:
        return [np.nan, np.nan]
    return [scored(number).surprisal[1:].sum() for number in pair]


def _surveys(design: Design, scorer: Scorer, readings: list[Reading]) -> dict[Tokens, np.ndarray]:
    """For each distinct text, a row of `SURVEYED` after each token."""
    length, stride = design.window(scorer.checkpoint)
    lead = int(design.choices["bos"])
    texts = sorted({reading.tokens for reading in readings})  # which puts those that begin alike together
    windows = [_Window(text, *part) for text in texts for part in prompts.windows(text, lead, length, stride)]
    jobs = [*_in_jobs(windows)]
    by_window: dict[Tokens, list[np.ndarray]] = {text: [] for text in texts}
    for scores in scorer.stream(map(_queries, jobs), len(jobs), "Texts, in groups"):
        for labels, score in scores:
            by_window[labels["text"]].append(np.array(score.survey))
    return {text: _stitched(surveys) for text, surveys in by_window.items()}


def _queries(windows: list[_Window]) -> Cells[Query]:
    return Cells(
        ({"text": window.text}, Query(Prompt.of(window.tokens), (Survey(window.start),))) for window in windows
    )


def _stitched(surveys: list[np.ndarray]) -> np.ndarray:
    """Join a text's windows. Each one's last row is dropped, since only the next window scores what follows it."""
    *earlier, last = surveys
    return np.vstack([*(rows[:-1] for rows in earlier), last])


def _in_jobs(windows: list[_Window]) -> Iterator[list[_Window]]:
    """Group windows into jobs of about `JOB_TOKENS`, not counting the start that each shares with the one before."""
    job: list[_Window] = []
    size = 0
    for window in windows:
        shared = len(os.path.commonprefix([job[-1].tokens, window.tokens])) if job else 0  # noqa: RUF071
        new = len(window.tokens) - shared
        if job and size + new > JOB_TOKENS:
            yield job
            job, size, new = [], 0, len(window.tokens)
        job.append(window)
        size += new
    yield job


def _word_values(reading: Reading, scored: _Scored) -> np.ndarray:
    """One text's values, with a row for each of `layout.WORD_VALUES` and a column for each word."""
    bounds = reading.words
    plain, corrected = scored.between(bounds)
    return np.array([plain, corrected, scored.entropy[bounds[:-1]], scored.entropy[bounds[1:]], np.diff(bounds)])


def _file_columns(items: Items) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The items file's columns: those with a value for each text, and those with one for each word."""
    first = items.texts[0]
    by_text = {name: [text.columns[name] for text in items.texts] for name in first.columns}
    by_word = {
        name: [value for text in items.texts for value in text.word_columns[name]] for name in first.word_columns
    }
    return by_text, by_word


def _pairs(items: Items, readings: list[Reading], scored: Callable[[int], _Scored]) -> xr.Dataset:
    """The disambiguating word of each garden-path pair's two sentences, with its surprisal."""
    values, positions, compared = [], [], []
    for pair in items.pairs:
        sentences = [items.texts[number].sentence for number in pair.texts]
        # Where the word alone is compared, one sentence may go on with punctuation: so neither is taken to end there.
        is_whole = all(sentence.critical[1] in sentence.word_ends for sentence in sentences)
        values.append([scored(number).between(readings[number].critical, is_whole) for number in pair.texts])
        positions.append([sentence.critical_word for sentence in sentences])
        compared.append([sentence.text[slice(*sentence.critical)] for sentence in sentences])
    surprisal = np.array(values)[..., 0]  # (pair, ambiguity, plain or corrected)
    return layout.of_pairs(
        [(pair.construction, pair.item) for pair in items.pairs],
        pair_text=[pair.texts for pair in items.pairs],
        pair_position=positions,
        pair_word=compared,
        pair_surprisal=surprisal[..., 0],
        pair_corrected_surprisal=surprisal[..., 1],
    )


def _suite(items: Items, suite: Suite, readings: list[Reading], scored: Callable[[int], _Scored]) -> xr.Dataset:
    """Each region's text and surprisal, by item and condition."""

    def contents(number: int) -> dict[str, str]:
        return dict(zip(suite.regions, items.texts[number].sentence.regions, strict=True))

    def surprisals(number: int) -> dict[str, float]:
        by_token, bounds = scored(number).surprisal, itertools.pairwise(readings[number].regions)
        values = (measures.of_region(by_token[start:stop], suite.metric) for start, stop in bounds)
        return dict(zip(suite.regions, values, strict=True))

    by_item = Cells(({"item": item}, conditions) for item, conditions in suite.items.items())
    texts = by_item.spread("condition", dict)
    long_name = f"{suite.metric} of its tokens' surprisal"
    found = xr.Dataset(
        {
            "suite_text": texts.array("the text's number"),
            "region_text": texts.spread("region", contents).array("the region's text"),
            "region_surprisal": texts.spread("region", surprisals).array(long_name, "nats"),
        }
    )
    return found.assign(layout.variables(formula=suite.predictions)) if suite.predictions else found
