"""A whole kind of study, as an example: how likely are some words after "The"? Comments name each part's file."""

from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from patchstudy.analysis.cells import beyond
from patchstudy.analysis.results import RESULTS, ResultType
from patchstudy.analysis.wording.parts import Table, frame
from patchstudy.study.inputs.settings import Settings
from patchstudy.study.inputs.tokens import Encoder
from patchstudy.study.kinds import STUDY_KINDS
from patchstudy.study.measure.cells import Cells
from patchstudy.study.record.kind import Kind, Stage
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Candidate


@dataclass(frozen=True)
class Design:  # design.py
    study: Settings
    materials: dict

    @classmethod
    def parse(cls, files, choices):
        return cls(Settings.parse(files["study.toml"]), {"words": files["words.txt"].text.split()})


def build(design, checkpoint):  # prompts.py
    encoder = Encoder(checkpoint)
    lead = encoder.encode("The")
    reads = {word: Candidate("word", encoder.continuation(lead, f" {word}")) for word in design.materials["words"]}
    return [Cells([({"word": word}, Query(lead.prompt, (read,)))]) for word, read in reads.items()]


def measure(design, scorer):  # measure.py
    scores = scorer.score(build(design, scorer.checkpoint), "Words")
    logp = scores.map(lambda score: score.totals["word"]).array("log probability of the word", "nats")
    return xr.Dataset({"logp": logp}, attrs={"result": "words", "title": "Words"})


WORDS = Kind(  # kind.py
    name="words",
    shipped=Path(__file__).parent,
    materials=("words.txt",),
    parse=Design.parse,
    align=lambda design, checkpoint: [f"All {len(build(design, checkpoint))} words align."],
    first=Stage("words", measure, "descriptive"),
)

STUDY_KINDS["words"] = WORDS  # a row in study/kinds.py
RESULTS["words"] = ResultType(  # a row in analysis/results.py
    sections=lambda dataset, full: [Table("words", "Log probabilities", frame(dataset["logp"], "word"))],
    verify=lambda dataset: beyond(dataset["logp"].clip(min=0), 0, "a probability is above 1"),
    exported=("logp",),
)
