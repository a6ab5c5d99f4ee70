"""`trainer.generate`."""

from collections.abc import Iterable, Mapping
from typing import Any

from zerodrift import _engine
from zerodrift.data.prompts import as_prompt, with_system_prompt
from zerodrift.errors import InputError
from zerodrift.evaluation import completion_records
from zerodrift.model import Model
from zerodrift.options import Settings, accept_all
from zerodrift.text.stop_strings import token_texts

_SAMPLING = (
    *("seed", "max_completion_length", "temperature", "top_k", "top_p", "min_p", "ignore_eos"),
    *("stop_strings", "system_prompt", "chat_template_kwargs", "num_generations"),
)
# OpenAI's and transformers' names.
_ALIASES = {
    **dict.fromkeys(("max_tokens", "max_new_tokens"), "max_completion_length"),
    **dict.fromkeys(("n", "num_return_sequences"), "num_generations"),
    "stop": "stop_strings",
}


def generate(
    policy: _engine.Policy, model: Model, run: Settings, prompts: Any, sampling: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """One call of the engine, so that one version completes all the prompts."""
    given = {_ALIASES.get(name, name): value for name, value in sampling.items()}
    if unknown := [name for name in given if name not in _SAMPLING]:
        raise InputError(
            f"generate() takes no {', '.join(unknown)}; it takes {', '.join(_SAMPLING)}"
        )
    if len(given) < len(sampling):
        raise InputError(f"generate() was given one option under two names: {', '.join(sampling)}")
    values: dict[str, Any] = (
        {name: run[name] for name in _SAMPLING} | {"num_generations": 1} | accept_all(given)
    )
    settings, encoded = Settings(values), []
    prompts = (
        list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else prompts
    )
    if not isinstance(prompts, list) or any(isinstance(one, Mapping | int) for one in prompts[:1]):
        prompts = [prompts]
    has_conversations = False
    for index, prompt in enumerate(prompts):
        place = f"prompts[{index}]"
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            encoded.append(model.checked_ids(prompt, place, "prompt"))
            continue
        prompt = with_system_prompt(as_prompt(prompt, place), values["system_prompt"])
        has_conversations |= not isinstance(prompt, str)
        encoded += model.require_tokenizer().encode_prompts(
            [prompt], values["chat_template_kwargs"]
        )
    if has_conversations:
        model = model.for_conversations(run)
    kept = ("eos_token_ids", "valid_vocab_size", "max_running_sequences", "micro_batch_tokens")
    options = settings.engine_options() | {n: model.options[n] for n in kept if n in model.options}
    if stops := values["stop_strings"]:
        options["token_texts"] = token_texts(stops, model.require_tokenizer())
    rollout = policy.generate(encoded, options)
    version = {"policy_version": rollout["policy_version"]}
    return [record | version for record in completion_records(rollout, model)]
