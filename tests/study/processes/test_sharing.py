"""Tasks are shared out and come back in order, and a link notices a peer that has gone silent."""

import pickle
import queue
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
from torch import distributed

from patchstudy.study.errors import ProcessLost
from patchstudy.study.measure.processes import link
from patchstudy.study.measure.processes.sharing import Task, in_order
from patchstudy.study.measure.processes.team import Team
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.sites import Site


class Threaded:
    """A link to a worker that is only a thread. Its engine is its rank."""

    def __init__(self, rank):
        self.rank = rank

    def listen(self, on_message, on_end):
        self.on_message, self.on_end = on_message, on_end

    def send(self, message):
        threading.Thread(target=self.answer, args=[pickle.loads(message)]).start()

    def answer(self, compute):
        try:
            self.on_message(pickle.dumps((compute(self.rank), None)))
        except SystemExit:
            self.on_end(False)


def team_of(size):
    team = Team()
    for rank in range(1, size):
        team.add(rank, Threaded(rank))
    return team


def slowly(number, seconds, rank):
    time.sleep(seconds)
    return number, rank


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_each_task_is_accepted_once_the_first_first_and_few_are_held(size):
    rng, accepted, made = random.Random(size), [], []

    def accept(result):
        accepted.append(result)
        return result[0]

    def tasks():
        for number in range(60):
            made.append(number)
            saved = (number, "saved") if rng.random() < 0.2 else None
            yield Task(partial(slowly, number, 0.02 if number == 0 else rng.random() / 200), accept, saved)

    for expected, number in enumerate(in_order(tasks(), team_of(size), 0, lambda: None)):
        assert number == expected and len(made) - number <= 3 * size - 2
    assert accepted[0][0] == 0 and sorted(number for number, _ in accepted) == list(range(60))
    assert {rank for _, rank in accepted} == {"saved", *range(size)}


def test_a_stop_keeps_what_other_processes_had_finished():
    accepted = []

    def compute(number, rank):
        if rank == 0:
            time.sleep(0.3)
            raise KeyboardInterrupt
        return slowly(number, 0.05, rank)

    tasks = [Task(partial(compute, number), accepted.append, None if number else (0, "saved")) for number in range(9)]
    with pytest.raises(KeyboardInterrupt):
        list(in_order(tasks, team_of(2), 0, lambda: None))
    assert accepted == [(0, "saved"), (1, 1), (3, 1), (4, 1)]


def test_a_lost_worker_interrupts_a_long_job():
    def compute(rank):
        if rank:
            time.sleep(0.1)
            sys.exit()
        for _ in range(6000):
            time.sleep(0.01)
        raise AssertionError("the job ran to its end")

    team = team_of(2)
    with pytest.raises(ProcessLost, match="Process 1 of 2"), team.watched():
        list(in_order([Task(compute, print)] * 2, team, 0, lambda: None))


def test_a_link_outlasts_a_pause_in_messages_but_not_silence(monkeypatch):
    monkeypatch.setattr(link, "SILENCE", timedelta(seconds=1))
    monkeypatch.setattr(link, "_BEAT_SECONDS", 0.05)
    meet = partial(link.Link.meet, distributed.HashStore(), 1, is_local=True, is_alive=lambda: True)
    with ThreadPoolExecutor() as pool:
        first, worker = pool.map(meet, [True, False])
    heard = queue.SimpleQueue()
    first.listen(heard.put, heard.put)
    worker.listen(worker.send, lambda _: None)
    time.sleep(1.5)
    first.send(message := random.Random(0).randbytes(10**7))
    assert heard.get(timeout=60) == message
    monkeypatch.setattr(worker, "_send", lambda _: None)  # as when its node has lost power
    assert heard.get(timeout=60) is False
    first.close()
    worker.close()


def test_a_prompt_from_another_process_equals_one_made_there():
    plain = Prompt.of((1, 2, 3))
    prompt = plain.under((Edit(Site(0, (1,), "mlp"), Swap(Span(plain, (2,)))),))
    check = "import pickle, sys; p = pickle.load(sys.stdin.buffer); assert p in {p.under(()).under(p.given)}"
    subprocess.run([sys.executable, "-c", check], input=pickle.dumps(prompt), check=True)
