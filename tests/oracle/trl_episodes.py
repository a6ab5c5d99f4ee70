"""One step of our trainer with tools, and the same step of TRL's, given the turns that we sampled.

Only TRL's sampling is replaced. It resets its own environments, renders the prompts, parses the
turns, runs the tools, encodes their results, applies the limits and computes the loss.
"""

import copy
import itertools
import json
from dataclasses import dataclass
from datetime import datetime
from unittest import mock

import numpy as np
import pytest
import trl
from datasets import Dataset
from safetensors.numpy import load_file
from tiny_models.tensors import fuse

import zerodrift
from zerodrift.text.auto_tokenizer import FIXED_DATE


@dataclass
class Step:
    seen: dict  # the keywords that a reward function got
    masks: list
    rewards: dict  # by function, a list with None where it abstained
    advantages: list
    metrics: dict
    gradients: dict


def recording(seen):
    def variety(prompts, completions, completion_ids, environments=None, **keywords):
        seen.update(prompts=prompts, completions=completions, completion_ids=completion_ids)
        seen.update(answer=keywords.get("answer"))
        seen.update(environments=[(type(one), vars(one)) for one in environments or ()])
        seen.update(copy.deepcopy(seen))
        # Eighths, which TRL's FP32 holds exactly.
        return [sum(ids) % 8 / 8 for ids in completion_ids]

    return variety


def our_step(model, rows, agent, options):
    """Also returns the lines of rollouts.jsonl."""
    run, seen = model / "ours", {}
    # With no momentum and no clipping, Adam's first moment is the gradient.
    args = zerodrift.GRPOConfig(
        run, threads=1, save_steps=1, adam_beta1=0.0, max_grad_norm=1e9, **options
    )
    zerodrift.GRPOTrainer(model, recording(seen), args, rows, **agent).train()
    (metrics,), episodes = (
        [json.loads(line) for line in (run / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "rollouts.jsonl")
    )
    moments = load_file(run / "checkpoint-1" / "optimizer.safetensors")
    first = {k.removesuffix(".exp_avg"): v for k, v in moments.items() if k.endswith(".exp_avg")}
    return episodes, Step(
        seen,
        masks=[mask_of(episode) for episode in episodes],
        rewards={name: [e["rewards"][name] for e in episodes] for name in episodes[0]["rewards"]},
        advantages=[episode["advantage"] for episode in episodes],
        metrics=metrics,
        gradients=fuse(json.loads((model / "config.json").read_text()), first),
    )


def mask_of(episode):
    return episode.get("completion_mask") or [1] * len(episode["completion_ids"])


def turns_of(episode):
    """For each turn, all the ids before it, and its own."""
    turns, before = [], episode["prompt_ids"]
    tokens = zip(mask_of(episode), episode["completion_ids"], strict=True)
    for sampled, run in itertools.groupby(tokens, key=lambda token: token[0]):
        ids = [token for _, token in run]
        turns += [(before, ids)] * sampled
        before = before + ids
    # After a tool's result, TRL samples past the limit and then cuts the excess off.
    if not sampled:
        turns.append((before, []))
    if len(turns) > 1 and episode["finish_reason"] == "length":
        turns[-1][1].append(0)
    return turns


class ReplayingTrainer(trl.GRPOTrainer):
    def replay(self, episodes):
        self.rounds = itertools.zip_longest(*map(turns_of, episodes))

    def _generate_single_turn(self, prompt_ids, *_, **__):
        turns = [turn for turn in next(self.rounds) if turn]
        ours = [before for before, _ in turns]
        assert self.processing_class.decode(prompt_ids) == self.processing_class.decode(ours)
        assert prompt_ids == ours
        return [ids for _, ids in turns], None, None

    def _generate(self, prompts):
        generated = super()._generate(prompts)
        self.masks = generated[2]
        return generated


def trl_step(model, rows, agent, options, episodes):
    seen = {}
    args = trl.GRPOConfig(
        str(model / "trl"),
        model_init_kwargs={"dtype": "float32", "experts_implementation": "eager"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        router_aux_loss_coef=0.0,
        **options,
    )
    dataset = Dataset.from_list(rows) if rows else None
    trainer = ReplayingTrainer(str(model), recording(seen), args, dataset, **agent)
    trainer.replay(episodes)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(
        [trainer.train_dataset[episode["row"]] for episode in episodes]
    )
    assert next(trainer.rounds, None) is None, "TRL ended its episodes sooner"
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    return Step(
        seen,
        masks=trainer.masks,
        rewards={
            name: [None if np.isnan(reward) else reward for reward in rewards]
            for name, rewards in trainer._logs["rewards"].items()
        },
        advantages=inputs["advantages"].tolist(),
        metrics=metrics | {"loss": loss.item()},
        gradients={name: tensor.grad.numpy() for name, tensor in trainer.model.named_parameters()},
    )


def assert_same_step(model, rows, make_agent, **options):
    """Returns our episodes and step. `make_agent` gives each trainer its tools and environments."""
    options = {"max_steps": 1, "num_generations": 8, "per_device_train_batch_size": 16, **options}
    episodes, ours = our_step(model, rows, make_agent(), options)
    # Some templates write the date. Ours is fixed, and TRL's comes from this clock.
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.fromisoformat(str(FIXED_DATE))
        theirs = trl_step(model, rows, make_agent(), options, episodes)

    assert ours.metrics["sampling/sampling_logp_difference/max"] == 0
    assert ours.seen == theirs.seen
    assert ours.masks == theirs.masks
    assert ours.rewards == theirs.rewards
    counts = [
        name for name in theirs.metrics if name.startswith(("tools/", "completions/", "num_tokens"))
    ]
    assert len(counts) == 10
    for name in counts:  # TRL divides in FP32.
        assert np.float32(ours.metrics[name]) == theirs.metrics[name], name

    np.testing.assert_allclose(ours.advantages, theirs.advantages, rtol=0, atol=1e-6)
    for name in ("loss", "entropy", "reward", "reward_std"):
        assert ours.metrics[name] == pytest.approx(theirs.metrics[name], rel=1e-6, abs=1e-6), name
    assert ours.gradients.keys() == theirs.gradients.keys()
    for name, expected in theirs.gradients.items():
        error = np.linalg.norm(ours.gradients[name] - expected)
        assert error <= 1e-5 * np.linalg.norm(expected), name
    assert ours.metrics["grad_norm"] > 0
    return episodes, ours
