"""The C++ engine. It works on token ids, and every call that computes releases the GIL.

`options` is always a mapping of the engine's options (see `option_schema`); those left out take
their defaults, and an unknown or invalid one raises `InputError`. A model's folder may also be an
adapter's. With `stop_strings`, the entry `token_texts` maps each id that may be part of one, as
text, to the bytes that it spells, in hexadecimal.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray
from typing_extensions import NotRequired

NUMERICS_VERSION: int

# A row to learn from: its ids, and for each a byte that is 1 if that token is a label.
Example = tuple[NDArray[np.int32], bytes]

class InputError(ValueError):
    """The user's input is at fault; the message names the cause."""

class RunError(RuntimeError):
    """A run failed after it had started."""

class DriftError(RunError):
    """The learner's log-probs differed from the sampler's."""

class OptionSpec(TypedDict):
    name: str
    type: Literal["bool", "int", "float", "str", "bytes"]  # bytes: an int, or text such as "6GiB"
    optional: bool  # None is allowed
    list: bool  # a list of `type`
    default: Any
    choices: list[str]
    defines_result: bool
    grpo_only: bool  # supervised training, which `loss_type` chooses, refuses it
    help: str

class Completion(TypedDict):
    ids: list[int]  # with the EOS, if it has one
    logprobs: list[float]
    finished: bool  # it ended on an EOS or a stop string, rather than at the length limit
    # The rest are an episode's. A token that was fed has 0 in the mask, and None for a log-prob.
    completion_mask: NotRequired[list[int]]
    own_prompt_ids: NotRequired[list[int]]  # what its prompt has after the group's
    transcript: NotRequired[str]

class Group(TypedDict):
    row: int
    prompt_ids: list[int]
    completions: list[Completion]

class Rollout(TypedDict):
    policy_version: int
    weights_digest: str
    groups: list[Group]

class Scores(TypedDict):
    """What the reward functions made of a rollout. Lists run over its completions, in order."""

    rewards: dict[str, list[float | None]]  # by function name, in the order of `reward_weights`
    notes: NotRequired[list[dict[str, Any]]]  # more fields for each line of rollouts.jsonl
    metrics: NotRequired[dict[str, float]]  # more fields for metrics.jsonl

class ScoredGroup(TypedDict):
    step: int  # the updates before the first one on its batch
    row: int
    rewards: list[float | None]  # each completion's weighted sum

class Outcome(TypedDict):
    step: int  # updates made, those before a resume included
    stopped: bool  # it left before the last step: there is a checkpoint, and no final/
    weights_digest: str

class Activity(TypedDict):
    name: str  # such as "sampling"
    unit: str  # what `done` and `total` count, such as "sequences"
    done: int
    total: int  # 0 if it is not known
    tokens: int
    seconds: float  # since it began

class Weights:
    """The master weights during an update, under the tensor names of the model's own files.

    A model with adapters shows only those, under PEFT's names.
    """

    def keys(self) -> list[str]: ...
    def items(self) -> list[tuple[str, NDArray[np.float32]]]: ...
    def __iter__(self) -> Iterator[str]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, name: str) -> NDArray[np.float32]:
        """A private copy; changes to it are committed when the callback returns."""
    def __setitem__(self, name: str, values: NDArray[np.float32]) -> None: ...

# Takes an episode, the ids to feed it, its transcript, and an error that fails the run, or "".
Reply = Callable[[int, list[int], str, str], None]

class Environment(Protocol):
    """See include/zerodrift/environment.h. The engine calls it from threads of its own."""

    max_observation_length: int

    def reset(self, starts: Sequence[tuple[int, int]]) -> list[list[int]]:
        """Each start is a row and a group seed. Returns each episode's prompt, or nothing."""
    def step(self, turns: Sequence[tuple[int, list[int], int]], reply: Reply) -> None:
        """Each turn is an episode, its new ids and its room, and needs one reply in time."""

class Agent(Protocol):
    """See src/serve/agent.h. The engine calls it from a thread of its own."""

    def play(self, starts: Sequence[tuple[int, int]], cancelled: Callable[[], bool]) -> list[str]:
        """Each start is a row, and an episode for `ServiceClient.submit`. Returns transcripts."""

class Spellings:
    """The bytes of each token, by which stop strings are matched."""

    def __init__(self, by_token: Sequence[bytes], /) -> None: ...

class ServiceClient:
    """See src/serve/service.h. The policy needs the option `serve_port`, or an agent."""

    def __init__(self, policy: Policy, /) -> None: ...
    @property
    def max_model_len(self) -> int: ...
    def choices(self) -> int:
        """Those that wait or run, of all clients."""
    def submit(
        self,
        prompts: Sequence[Sequence[int]],
        options: Mapping[str, Any],
        stop_tokens: Sequence[int],
        stop_strings: Sequence[str],
        spellings: Spellings,
        alternatives: int,
        streams: bool,
        episode: int | None,
    ) -> int:
        """Returns the job's number. `stop_tokens` hold even under `ignore_eos`."""
    def abort(self, job: int, /) -> None: ...
    def accept(self, job: int, /) -> None:
        """An episode's job is trained on only once it has finished and been accepted."""
    def take(self, milliseconds: int, /) -> list[tuple[Any, ...]]:
        """Waits that long for outputs: a job, and the fields of `serving.sampler.Output`.

        `finish` is "", "stop_token", "stop_string", "length" or "error".
        """

class Policy:
    """A model and its current version. Every method may be called from any thread."""

    def __init__(self, folder: str, options: Mapping[str, Any]) -> None: ...
    @property
    def version(self) -> int: ...
    @property
    def weights_digest(self) -> str: ...
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        options: Mapping[str, Any],
        first_row: int = 0,
        environment: Environment | None = None,
    ) -> Rollout:
        """Prompt i draws from the random stream of row `first_row + i`."""
    def play(
        self, agent: Agent, rows: Sequence[int], options: Mapping[str, Any], first_row: int
    ) -> Rollout: ...
    def route_margins(self, tokens: Sequence[int]) -> list[float]:
        """At each token, how near a router of any layer came to choosing another expert."""
    def score(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], options: Mapping[str, Any]
    ) -> list[list[float]]:
        """The learner's log-probs for each (prompt, completion)."""
    def evaluate(self, examples: Sequence[Example], options: Mapping[str, Any]) -> dict[str, float]:
        """`loss`, `entropy` and `mean_token_accuracy` over all labels, and `num_labels`."""
    def apply_weight_update(self, version: int, callback: Callable[[Weights], None]) -> None: ...
    def save(self, folder: str, dtype: str = "float32", merge: bool = False) -> None:
        """Writes config, weights and the tokenizer files that came with the model.

        Adapters are written alone, as PEFT reads them, or with `merge` added into their base.
        """

class Trainer:
    def __init__(
        self,
        model_folder: str,
        options: Mapping[str, Any],
        prompts: Sequence[Sequence[int]],
        dataset_digest: str = "",
        tokenizer_folder: str = "",
        description: Mapping[str, str] = {},
        examples: Sequence[Example] = [],
        environment: Environment | None = None,
        agent: Agent | None = None,
    ) -> None:
        """Plans memory, then loads the model.

        `prompts` has one entry per dataset row, and a group's `row` indexes it. `dataset_digest`
        stands for whatever else of the data decides the result; a resume refuses a change in it
        or in the prompts. Saved models take their tokenizer files from `tokenizer_folder`, or
        else from the model's. `description` goes into run.json, and a resume names what has
        changed in it. Supervised training has `examples` in place of `prompts`.
        """
    @property
    def policy(self) -> Policy: ...
    @property
    def total_steps(self) -> int: ...
    def train(
        self,
        reward: Callable[[Rollout, int], Scores] | None,
        on_step: Callable[[dict[str, Any]], None],
        on_notice: Callable[[str], None],
        on_start: Callable[[int], None],
        on_save: Callable[[str], None],
        resume: bool | str = False,
        hooks: Mapping[str, tuple[str, Callable[..., Any]]] = {},
        best_step: Callable[[], int | None] | None = None,
        end_with_best: bool = True,
    ) -> Outcome:
        """Runs the loop, and writes metrics.jsonl, rollouts.jsonl, checkpoints and final/.

        `reward(rollout, step)` is called on a thread of its own, one batch at a time and in
        order; `step` counts the updates before the first one on that batch. The others are called
        on the caller's thread: `on_start(step)` once the folder is claimed and any checkpoint is
        loaded, `on_step(metrics)` after each update, `on_save(folder)` after each checkpoint.
        If one of them raises, the run saves a checkpoint and raises the same exception. Before
        it returns or raises, `train` waits for a `reward` call in progress to end.
        `resume` is True for the newest checkpoint in `output_dir`, or a checkpoint's folder.

        `hooks` has a name and a function for any of these, which the caller's thread calls:
        `select_prompts(step, count, scored_groups)` returns rows; `advantage_func(rollout,
        scored_groups)` returns an FP64 array for each completion; `loss_func(step, keywords)`
        returns the loss and such arrays. Pruning spares the checkpoint of `best_step()`, and with
        `end_with_best` a finished run takes its weights.
        """
    def together(self, lead: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Under mpirun, all ranks call it; rank 0 runs `lead`, and all get its result as JSON."""
    def request_stop(self) -> None:
        """Makes `train` save and return promptly. An exception from `reward` is then dropped."""
    def request_stop_for(self, signal: int) -> None:
        """The same, from any rank. Rank 0 learns of it after the step, as `stop_signal`."""
    @property
    def stop_signal(self) -> int:
        """0 unless a signal to another rank is stopping the run."""
    def request_finish(self) -> None:
        """The same, but the run counts as finished, and writes final/."""
    def request_save(self) -> None:
        """Makes `train` save a checkpoint once the current step is done."""

def activities() -> list[Activity]:
    """What the engine is doing in this process, oldest first. It never waits for that work."""

def launched_rank() -> int:
    """This process's rank by the launcher's environment; 0 if it runs alone."""

def launched_ranks() -> int:
    """How many ranks the launcher started; 1 if this process runs alone."""

def option_schema() -> list[OptionSpec]: ...
def check_options(options: Mapping[str, Any]) -> None: ...
def max_memory_bytes(options: Mapping[str, Any]) -> int | None: ...
def numeric_match(completion: str, answer: str) -> bool:
    """Whether the completion's final answer equals the gold answer, as exact rationals."""

def is_untrained_token(model_folder: str, token: int) -> bool:
    """Whether the token's row of the head is all but zero, or all but a copy of another row."""

def create_model(folder: str, config: Mapping[str, Any], seed: int) -> None:
    """Writes config.json and randomly initialised weights."""

def plan(
    model_folder: str,
    options: Mapping[str, Any],
    prompt_length: int,
    ranks: int = 1,
    observation_length: int | None = None,
    agent: bool = False,
    assumed: Mapping[str, float] = ...,
) -> dict[str, Any]:
    """The memory plan, from config.json alone. For supervised training, give the longest row.

    Keys: `parameters`, `trained_parameters`, `expert_slices`, `peak_bytes`, `limit_bytes`, `fits`,
    and `parts` (name to bytes; they add up to the peak), all of `largest_rank`; `choices` (name to
    value) and `rank_peak_bytes`. With several ranks, `step` is the estimate that
    docs/evidence/traffic.md describes, under the flags of `plan` that `assumed` holds.
    """

def verify(
    run_folder: str,
    options: Mapping[str, Any],
    on_step: Callable[[int, str], None],
    model_folder: str = "",
    checkpoint: str = "",
) -> int:
    """Replays a run with its recorded rewards, and returns the number of steps confirmed.

    `options` may hold only options that change no bit. `on_step(step, digest)` follows each
    confirmed step; the first that differs raises `RunError`.
    """

def diff(first_run: str, second_run: str) -> dict[str, Any]:
    """Where two runs part.

    Keys: `steps_compared`, `step` (None if they agree), `what` ("prompts", "samples", "tools",
    "rewards", "examples", "weights" or "fork"), `detail` (a sentence), `options` (name to its two
    values, for the options, config keys and facts about the data that differ), `checkpoint_step`
    (the first checkpoint from `step` on that both have, or None) and `tensors` (the names that
    differ there).
    """
