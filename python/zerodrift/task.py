"""A dataset made ready for the engine: its prompts as token ids, and the rewards that judge it."""

from __future__ import annotations

import hashlib
import json
import os
from typing import TYPE_CHECKING, Any

from zerodrift import _engine, serving, worker
from zerodrift.data import Dataset, Rows, Selection, load_dataset
from zerodrift.data.columns import unpack
from zerodrift.data.rows import TEMPLATE_COLUMNS
from zerodrift.episodes.agent import Agent
from zerodrift.episodes.dialect import Dialect
from zerodrift.episodes.player import Player
from zerodrift.episodes.toolbox import Toolbox
from zerodrift.errors import InputError, RunError
from zerodrift.memory import MIB, UNLIMITED, MemoryLimit
from zerodrift.model import Model
from zerodrift.options import Settings, all_options
from zerodrift.rewards.runner import RewardRunner
from zerodrift.terminal import notice

if TYPE_CHECKING:
    from zerodrift.episodes.harness import Harness

_DATA_OPTIONS = (
    *("prompt_column", "answer_column", "system_prompt", "chat_template_kwargs"),
    *("dataset_config", "dataset_split", "max_tool_calling_iterations"),
)
_TEMPLATE_OPTIONS = ("chat_template", "chat_template_kwargs")
_PLANNED_BYTES_PER_TOKEN = 24  # as in the engine's planner
_TEXT_COPIES = 4  # in the scores, their copy, and a checkpoint's JSON and its text
_LEAST_FOR_THE_ENGINE = 256 * MIB


def path_of(source: Any) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def training_part(settings: Settings) -> Selection:
    return Selection(settings["dataset_split"], settings["dataset_config"])


def held_out_part(source: Any, settings: Settings, training_path: str | None) -> Selection:
    shared = training_path is not None and path_of(source) == training_path
    config = settings["eval_config"] or (settings["dataset_config"] if shared else None)
    return Selection(settings["eval_split"], config, held_out=True)


def read_dataset(
    source: Any,
    settings: Settings,
    part: Selection | None = None,
    toolbox: Toolbox | None = None,
    agent: Agent | None = None,
) -> Dataset:
    """Unless `part` says otherwise, it reads the rows to train on. Tools need conversations."""
    part = part or training_part(settings)
    system_prompt = settings["system_prompt"]
    dataset = load_dataset(
        source,
        prompt_column=settings["prompt_column"],
        answer_column=settings["answer_column"],
        system_prompt=(system_prompt or "") if toolbox else system_prompt,
        split=part.split,
        config_name=part.config_name,
        held_out=part.held_out,
        memory=memory_limit(settings),
        for_environment=agent is not None or (toolbox is not None and toolbox.has_environments),
    )
    if agent is not None:
        if system_prompt:
            notice("system_prompt reaches the agent only in a row's column 'prompt', if it has one")
        return dataset
    first = dataset.rows[0]
    if isinstance(first["prompt"], str):
        unused = [name for name in _TEMPLATE_OPTIONS if settings.values.get(name)]
        unused += [f"the column {name}" for name in TEMPLATE_COLUMNS if name in first]
        for name in unused:
            notice(f"{name} has no effect on plain prompts; see system_prompt")
    elif toolbox is None:
        notice_unusable_tools(first)
    elif "tools" in Dataset.template_variables(first, settings["chat_template_kwargs"]):
        notice("the chat template gets the tools that can be called, and not the data's schemas")
    return dataset


def blank_rows(toolbox: Toolbox, count: int) -> Rows:
    """In place of a dataset, for an environment that writes its own prompts."""
    if toolbox.routes:
        raise InputError(
            "a dict of factories needs a dataset, whose column 'environment' chooses among them"
        )
    return Rows([{"prompt": ""} for _ in range(count)], [f"group {i}" for i in range(count)])


def notice_idle_options(toolbox: Toolbox | None, agent: Agent | None, settings: Settings) -> None:
    needs = {}
    if toolbox is None or not toolbox.has_environments:
        needs["max_observation_length"] = "environment_factory"
    if toolbox is None:
        needs |= dict.fromkeys(("max_tool_calling_iterations", "tool_timeout"), "tools")
    if agent is None:
        needs["agent_timeout"] = "agent"
        if settings["serve_port"] is None:
            needs["max_model_len"] = "agent or serve_port"
    elif settings["max_prompt_length"] is not None:
        notice("max_prompt_length has no effect on an agent's requests; see max_model_len")
    for name, needed in needs.items():
        if settings[name] != all_options()[name].default:
            notice(f"{name} has no effect without {needed}")


def notice_unusable_tools(row: dict[str, Any]) -> None:
    if unpack(row.get("tools")) and "tools" not in Dataset.template_variables(row, None):
        notice("the column tools holds no list of JSON schemas, so the template does not get it")


def memory_limit(settings: Settings) -> MemoryLimit:
    """On a GPU, `max_memory` is about the device."""
    if settings["max_memory"] is None or settings["device"] == "cuda":
        return UNLIMITED
    return MemoryLimit(_engine.max_memory_bytes({"max_memory": settings["max_memory"]}))


def encode_prompts(
    dataset: Dataset, model: Model, settings: Settings, toolbox: Toolbox | None = None
) -> list[list[int]]:
    memory, shared = memory_limit(settings), settings["chat_template_kwargs"]
    plain = isinstance(dataset.rows[0]["prompt"], str)
    if toolbox is not None:
        toolbox.check_routes(dataset)
    variables = dataset.template_variables if toolbox is None else toolbox.template_variables
    inputs = ((row["prompt"], None if plain else variables(row, shared)) for row in dataset.rows)
    prompts: list[list[int]] = []
    engine_bytes = checked_bytes = 0  # for the copies that the engine will make
    for row, ids in enumerate(model.require_tokenizer().encode_each(inputs)):
        if not ids:
            raise InputError(f"{dataset.locate(row)}: the prompt has no tokens")
        prompts.append(ids)
        engine_bytes += 64 + 8 * len(ids)
        if engine_bytes > checked_bytes + MIB:
            checked_bytes = engine_bytes
            memory.check(f"the tokens of the prompts up to {dataset.locate(row)}", engine_bytes)
    if memory.limit is not None:
        worker.stop()
    return prompts


def warn_past_context(prompts: list[list[int]], model: Model, settings: Settings) -> None:
    longest, completion = max(map(len, prompts)), settings["max_completion_length"]
    if (context := model.context_length) is not None and longest + completion > context:
        notice(
            f"a prompt of {longest} tokens and max_completion_length ({completion}) pass the "
            f"model's context of {context} (max_position_embeddings); it may write nonsense there"
        )


def usable_rows(prompts: list[list[int]], limit: int | None) -> list[int]:
    rows = [row for row, ids in enumerate(prompts) if limit is None or len(ids) <= limit]
    if not rows:
        raise InputError(
            f"every prompt is longer than max_prompt_length ({limit}); "
            f"the shortest has {min(map(len, prompts))} tokens"
        )
    return rows


class Task:
    def __init__(
        self,
        dataset: Dataset,
        reward_funcs: Any,
        model: Model,
        settings: Settings,
        toolbox: Toolbox | None = None,
        agent: Agent | None = None,
    ) -> None:
        self.dataset = dataset
        self.player: Player | None = None
        self.harness: Harness | None = None
        self._worker_bytes = 0
        if agent is not None or settings["serve_port"] is not None:
            serving.require_extra("serve_port")
            self._worker_bytes = serving.worker_bytes(model, settings)
            model = serving.with_service(model, settings, in_run=True)
            if agent is not None:
                model = model.for_conversations(settings)
        self.model = model = model.for_prompts(dataset, settings)
        if agent is not None:
            from zerodrift.episodes import harness

            self.harness = harness.Harness(agent, dataset, model, settings)
        self._agent = agent
        if toolbox is not None:
            dialect = Dialect(toolbox, model.require_tokenizer(), settings)
            self.model = model.ending_at(dialect.stop_tokens)
            self.player = Player(toolbox, dialect, dataset, model, settings)
            self._worker_bytes = dialect.worker_bytes
        self._toolbox = toolbox
        self._settings = settings
        self._cancelled = False
        self.rewards = RewardRunner(
            reward_funcs,
            dataset,
            model.require_tokenizer(),
            chat_template_kwargs=settings["chat_template_kwargs"],
            timeout=settings["reward_timeout"] or None,
            toolbox=toolbox,
            agent=agent,
        )
        self.rewards.check()
        self.reward_names = names = self.rewards.names
        self.weights: list[float] = list(settings["reward_weights"] or [1.0] * len(names))
        if len(self.weights) == self.rewards.given_count:
            self.weights += [1.0] * (len(names) - len(self.weights))
        if len(self.weights) != len(names):
            raise InputError(
                f"reward_weights has {len(self.weights)} entries, but the reward functions "
                f"number {len(names)}: {', '.join(names)}"
            )
        if agent is not None:  # It writes its own prompts, and the engine only counts these.
            self.prompts, self.usable_rows = [[0]] * len(dataset), list(range(len(dataset)))
            return
        self.prompts = encode_prompts(dataset, model, settings, toolbox)
        self.usable_rows = usable_rows(self.prompts, settings["max_prompt_length"])
        warn_past_context([self.prompts[row] for row in self.usable_rows], model, settings)

    @property
    def longest(self) -> int:
        return max(len(self.prompts[row]) for row in self.usable_rows)

    def memory_options(self) -> dict[str, int]:
        """The engine's `max_memory`, less what the text of a batch takes beyond its plan.

        Every completion is logged with its prompt's text, and the plan counts only tokens. Episodes
        and a server also keep the tokenizer's process running.
        """
        settings, limit = self._settings, memory_limit(self._settings).limit
        if limit is None:
            return {}
        if self._worker_bytes:
            limit -= self._worker_bytes
            if limit < _LEAST_FOR_THE_ENGINE:
                raise InputError(
                    f"max_memory is too little for {'tools' if self._toolbox else 'serving'}: the "
                    "process that reads and writes their "
                    f"messages takes {self._worker_bytes // MIB:,} MiB of it"
                )
        excess = max(
            _TEXT_COPIES * len(str(self.dataset.rows[row]["prompt"]).encode())
            - _PLANNED_BYTES_PER_TOKEN * len(self.prompts[row])
            for row in self.usable_rows
        )
        groups = settings["prompts_per_step"] * settings["rollout_slices"]
        reserved = excess * groups * settings["num_generations"] * (1 + settings["rollout_ahead"])
        if reserved < 16 * MIB:  # The plan's allowance covers that.
            return {"max_memory": limit} if self._worker_bytes else {}
        if limit - reserved < _LEAST_FOR_THE_ENGINE:
            raise InputError(
                f"the text of a batch's prompts would take {reserved // MIB:,} MiB more, and pass "
                f"max_memory ({limit // MIB:,} MiB); lower prompts_per_step or num_generations"
            )
        return {"max_memory": limit - reserved}

    def score(self, rollout: _engine.Rollout, trainer_state: object) -> _engine.Scores:
        self.check_open()
        return self.rewards(rollout, trainer_state, self.player.environments if self.player else ())

    def check_open(self) -> None:
        if self._cancelled:
            raise RunError("scoring was cancelled")

    def cancel(self) -> None:
        """Fails the `score` in progress, and every later one until `reopen`."""
        self._cancelled = True
        self.rewards.cancel()
        if self.player is not None:
            self.player.cancel()
        if self.harness is not None:
            self.harness.cancelled = True

    def reopen(self) -> None:
        self._cancelled = False
        if self.harness is not None:
            self.harness.cancelled = False

    def digest(self) -> str:
        """Stands for the rows, the rewards' names and the tools, which a resume may not change."""
        parts: list[Any] = [self.dataset.digest, self.reward_names]
        if self._toolbox is not None:
            parts += [self._toolbox.schemas, self._settings["max_tool_calling_iterations"]]
        identity = json.dumps(parts, sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def description(self) -> dict[str, str]:
        """What it was made from, for `run.json`."""
        options = {name: self._settings[name] for name in _DATA_OPTIONS}
        if self._agent is not None:
            options |= self._agent.description() | {
                "max_model_len": self.model.options["max_model_len"]
            }
        return {
            **{name: str(value) for name, value in options.items() if value is not None},
            **self.model.description(),
            "reward_funcs": ", ".join(self.reward_names),
            **{f"the code of {name}": code for name, code in self.rewards.fingerprints().items()},
            **(self._toolbox.description() if self._toolbox else {}),
        }
