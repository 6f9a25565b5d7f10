"""An answer is never scored inside a chat model's reasoning."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.chat import chat_frame
from patchstudy.study.record.folder.run_folder import RunFolder
from support import MINIMAL_PAIRS, load, ok, pairs_study, refused, tiny

TURNS = "{% for m in messages %}User: {{ m.content }}\n{% endfor %}"


def tokenizer_ending(handover, unused=""):
    tokenizer = tiny.rehearsal_tokenizer()
    tokenizer.chat_template = f"{TURNS}{{{{ {json.dumps(handover)} }}}}{{# {unused} #}}"
    return tokenizer


def frame_of(*ending):
    return chat_frame(SimpleNamespace(tokenizer=tokenizer_ending(*ending), source=SimpleNamespace(location="it")))


@pytest.mark.parametrize(
    ("handover", "added"),
    [
        ("<|Assistant|><think>\n", "\n</think>\n\n"),
        ("[|assistant|]<thought>\n", "\n</thought>\n\n"),
        ("assistant\n<seed:think>", "\n</seed:think>\n\n"),
        ("<|start|>assistant", "<|channel|>final<|message|>"),
        ("assistant\n<think>\n\n</think>\n\n", ""),
        ("/nothink<|assistant|>\n<think></think>", ""),
        ("<|CHATBOT_TOKEN|><|START_THINKING|><|END_THINKING|>", ""),
        ("<|turn>model\n<|channel>thought\n<channel|>", ""),
        ("Model:\n", ""),
    ],
)
def test_a_reasoning_block_is_closed_if_it_is_open(handover, added):
    frame = frame_of(handover, "<|channel|>final<|message|>")
    assert frame.handover == f"\n{handover}{added}" and frame.closes_reasoning == bool(added)


@pytest.mark.parametrize("handover", ["[/INST][THINK]", "<|START_THINKING|>", "<think>\nOkay, ", "<|channel>thought\n"])
def test_one_that_cannot_be_closed_is_refused(handover):
    with pytest.raises(Refusal, match="opens a reasoning block"):
        frame_of(handover)


def test_a_run_scores_after_the_block_and_says_so_and_an_older_run_stops(model, monkeypatch):
    folder = shutil.copytree(model(), Path("thinker").resolve())
    tokenizer_ending("Model:<think>\n").save_pretrained(folder)
    table = re.sub(r"(The \{subject[^,]*),", r'"\1\nIt is the",', MINIMAL_PAIRS)
    ok("dev-gate", "--run", "run", "--study", pairs_study(table=table), "--model", folder, "--chat")
    assert "was made to skip its reasoning" in load("run", "development").attrs["deviations"]
    shown = ok("check", "--run", "run").replace("|", "")
    assert "<think>↵↵</think>↵↵" in shown

    opened = RunFolder.__init__

    def as_format_2(self, path):
        opened(self, path)
        self.registration.format_version = 2

    monkeypatch.setattr(RunFolder, "__init__", as_format_2)
    assert "end inside" in refused("explore", "--run", "run", "--site", "end@1")
