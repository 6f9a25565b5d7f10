"""Every text, word by word. Texts that begin alike are scored together, so a tree computes their start once."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import xarray as xr

from patchstudy.analysis import deviations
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


class _Scored:
    """One text's values at each boundary between its tokens, from before the first to after the last."""

    def __init__(self, reading: Reading, survey: np.ndarray, starts: np.ndarray) -> None:
        following, start, other, end, entropy = survey.T
        # `other` has the end of the text already. The reference package counts it twice, and so do we, to agree.
        rows = [following, entropy, np.logaddexp(start, end), np.logaddexp(other, end)]
        following, self.entropy, boundary, unspaced = np.insert(rows, 0, np.nan, axis=1)
        self.surprisal = -following[:-1]
        is_boundary = np.append(starts[[*reading.tokens]], True) & starts.any()
        self.ending = np.where(is_boundary, boundary, 0)
        if reading.has_end and starts.any():  # the end of the text is a boundary, and nothing follows it
            self.ending[-2:] = boundary[-2], 0
        self.opening = self.ending.copy()
        if starts.any() and not is_boundary[first := reading.words[0]]:
            self.opening[first] = unspaced[first]

    def between(self, bounds: Sequence[int], ends_a_word: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The surprisal of each stretch, as it is and corrected for where words end."""
        plain = np.add.reduceat(self.surprisal[: bounds[-1]], bounds[:-1])
        return plain, plain + self.opening[bounds[:-1]] - self.ending[bounds[1:]] * ends_a_word


def words(design: Design, scorer: Scorer) -> xr.Dataset:
    items, checkpoint = design.items, scorer.checkpoint
    readings = prompts.build(design, checkpoint)
    surveys, starts = _surveys(design, scorer, readings), checkpoint.token_classes[:, 0].numpy()

    def scored(number: int) -> _Scored:
        return _Scored(readings[number], surveys[readings[number].tokens], starts)

    columns = np.hstack([_word_values(reading, scored(number)) for number, reading in enumerate(readings)])
    cut = [text.name for text, reading in zip(items.texts, readings, strict=True) if reading.is_cut]
    window, stride = design.window(checkpoint)
    found = layout.of_words([text.sentence.words for text in items.texts], _own_columns(items)).assign(
        layout.variables(
            **dict(zip(layout.WORD_VALUES, columns, strict=True)),
            window=window,
            stride=stride,
            windowed_texts=sum(len(each.tokens) > window for each in readings),
            cut_texts=", ".join(dict.fromkeys(cut)),
            revision=scorer.model.source.revision,
        )
    )
    if items.pairs:
        found = found.merge(_pairs(items, readings, scored))
    if items.suite:
        found = found.assign(_suite(items, items.suite, readings, scored))
    if items.judged:
        paradigms, *texts = zip(*items.judged, strict=True)
        found = found.assign(layout.variables(judged_paradigm=paradigms, judged_text=np.transpose(texts)))
        if not design.choices["bos"]:
            totals = [_judged_without_bos(readings, scored, pair) for _, *pair in items.judged]
            found = found.assign(layout.variables(judged_surprisal=totals))
    found.attrs = {"result": "surprisal", "title": "Surprisal", "format_version": 2, **conventions(design, scorer)}
    found.attrs |= {"metric": items.suite.metric} if items.suite else {}
    return layout.along_model(layout.with_grid(found.assign(measures.summarise(found))), scorer.model.name)


def conventions(design: Design, scorer: Scorer) -> dict[str, str]:
    tokenizer, lead = scorer.checkpoint.tokenizer, prompts.leading_tokens(design, scorer.checkpoint)
    found = {
        "units": "nats",
        "bos": tokenizer.convert_ids_to_tokens(lead[0]) if lead else "none",
        "leading_space": "yes" if design.choices["leading_space"] else "no",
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
    """For each distinct text, a row of `job.SURVEYED` after each token."""
    window, stride = design.window(scorer.checkpoint)
    texts, lead = sorted({each.tokens for each in readings}), int(design.choices["bos"])
    jobs = [*_jobs([(text, *own) for text in texts for own in prompts.windows(text, lead, window, stride)])]
    groups = (
        Cells(({"text": text}, Query(Prompt.of(own), (Survey(start),))) for text, own, start in job) for job in jobs
    )
    parts: dict[Tokens, list[np.ndarray]] = {text: [] for text in texts}
    for scores in scorer.stream(groups, len(jobs), "Texts, in groups"):
        for labels, score in scores:
            parts[labels["text"]].append(np.array(score.survey))
    # A window's last row stands at the token where the next one starts to read, and only that one scores what follows.
    return {text: np.vstack([*(rows[:-1] for rows in own[:-1]), own[-1]]) for text, own in parts.items()}


def _jobs(windows: list[tuple[Tokens, Tokens, int]]) -> Iterator[list[tuple[Tokens, Tokens, int]]]:
    job: list[tuple[Tokens, Tokens, int]] = []
    size = 0
    for each in windows:
        new = len(each[1]) - (len(os.path.commonprefix([job[-1][1], each[1]])) if job else 0)  # noqa: RUF071
        if job and size + new > JOB_TOKENS:
            yield job
            job, size, new = [], 0, len(each[1])
        job.append(each)
        size += new
    yield job


def _word_values(reading: Reading, scored: _Scored) -> np.ndarray:
    """A row for each of `layout.WORD_VALUES`."""
    bounds = reading.words
    return np.array([*scored.between(bounds), scored.entropy[bounds[:-1]], scored.entropy[bounds[1:]], np.diff(bounds)])


def _own_columns(items: Items) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Those with a value for each text, and those with one for each word."""
    first = items.texts[0]
    return (
        {name: [text.columns[name] for text in items.texts] for name in first.columns},
        {name: [value for text in items.texts for value in text.word_columns[name]] for name in first.word_columns},
    )


def _pairs(items: Items, readings: list[Reading], scored: Callable[[int], _Scored]) -> xr.Dataset:
    values, sentences = [], [[items.texts[number].sentence for number in pair.texts] for pair in items.pairs]
    for pair, own in zip(items.pairs, sentences, strict=True):
        # Where the word alone is compared, one sentence may go on with punctuation: so neither is taken to end there.
        is_whole = all(each.critical[1] in each.word_ends for each in own)
        values.append([scored(number).between(readings[number].critical, is_whole) for number in pair.texts])
    plain, corrected = np.array(values)[..., 0].transpose(2, 0, 1)
    return layout.of_pairs(
        [(pair.construction, pair.item) for pair in items.pairs],
        pair_text=[pair.texts for pair in items.pairs],
        pair_position=[[each.critical_word for each in own] for own in sentences],
        pair_word=[[each.text[slice(*each.critical)] for each in own] for own in sentences],
        pair_surprisal=plain,
        pair_corrected_surprisal=corrected,
    )


def _suite(items: Items, suite: Suite, readings: list[Reading], scored: Callable[[int], _Scored]) -> xr.Dataset:
    def by_region(number: int) -> dict[str, float]:
        bounds, surprisal = readings[number].regions, scored(number).surprisal
        values = (measures.of_region(surprisal[a:b], suite.metric) for a, b in itertools.pairwise(bounds))
        return dict(zip(suite.regions, values, strict=True))

    texts = Cells(({"item": item}, own) for item, own in suite.items.items()).spread("condition", dict)
    contents = texts.spread(
        "region", lambda own: dict(zip(suite.regions, items.texts[own].sentence.regions, strict=True))
    )
    found = xr.Dataset(
        {
            "suite_text": texts.array("the text's number"),
            "region_text": contents.array("the region's text"),
            "region_surprisal": texts.spread("region", by_region).array(
                f"{suite.metric} of its tokens' surprisal", "nats"
            ),
        }
    )
    return found.assign(layout.variables(formula=suite.predictions)) if suite.predictions else found
