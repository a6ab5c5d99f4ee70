"""Rollouts sampled ahead: timing changes no bit, and a slow reward holds up no step."""

import asyncio
import random
import threading
import time

from runs import digest, logs, variety

from zerodrift.training.journal import Journal


def test_random_delays_give_the_same_run_twenty_times(make_trainer, tmp_path):
    def slow(**columns):
        time.sleep(random.uniform(0, 0.006))
        return variety(**columns)

    async def slow_async(completions, trainer_state, **_):
        await asyncio.sleep(random.uniform(0, 0.006))
        return [len(text) * trainer_state.global_step for text in completions]

    options = {"rewards": [slow, slow_async], "max_steps": 8, "rollout_interval": 2}
    runs = []
    for attempt in range(20):
        make_trainer(str(attempt), rollout_ahead=2, threads=1 + attempt % 3, **options).train()
        runs.append(logs(tmp_path / str(attempt)))
    assert runs == [runs[0]] * 20
    steps = runs[0]["metrics.jsonl"]
    assert len({step["weights_digest"] for step in steps}) == 8
    assert [step["rollout_version"] for step in steps] == [0, 0, 0, 0, 0, 0, 2, 2]


def test_a_step_is_made_and_logged_while_the_next_reward_waits(make_trainer, monkeypatch):
    scoring, logged, log_steps = threading.Event(), threading.Event(), Journal.log_steps

    def log_while_scoring(journal):
        assert scoring.wait(60)
        entry = log_steps(journal)
        logged.set()
        return entry

    def reward(trainer_state, **columns):
        if trainer_state.global_step == 1:
            scoring.set()
            assert logged.wait(60)
        return variety(**columns)

    monkeypatch.setattr(Journal, "log_steps", log_while_scoring)
    trainer = make_trainer(rewards=reward, rollout_ahead=1, logging_steps=1)
    assert trainer.train().global_step == 4


def test_a_trainer_works_off_the_main_thread(make_trainer):
    digests = []
    thread = threading.Thread(target=lambda: digests.append(digest(make_trainer("aside"))))
    thread.start()
    thread.join()
    assert digests == [digest(make_trainer())]
