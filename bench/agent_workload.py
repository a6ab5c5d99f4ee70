"""The episodes that both sides of the benchmark play: a model that always calls a tool.

Every turn is one call, with a query of random words, so every episode has the same shape.
"""

import asyncio
import itertools
import json
import random
import string
import sys
from pathlib import Path
from typing import Any

import workload

TURNS = 6
TURN_TOKENS = 16  # sampled, with the one that ends the turn
RESULT_WORDS = 16  # a token each
FRAME_TOKENS = 9  # that the template puts around a result
END = "<|im_end|>"

SHAPES: dict[str, dict[str, Any]] = {
    "moe-s-agent": workload.MOE,
    "tiny-agent": workload.MOE
    | {
        "vocab_size": 4096,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "max_position_embeddings": 1 << 17,
    },
}
_WORDS = [" " + "".join(word) for word in itertools.product(string.ascii_lowercase, repeat=3)]
_WORDS = _WORDS[:3000]
_CHOICES = 200  # words for each place in a query
_CALL = ['<tool_call>{"name": "search", ', '"arguments": {"query": "', '"}}</tool_call>', END]


class Library:
    """An environment with one tool."""

    result_words = RESULT_WORDS
    longest_wait = 0.0

    def reset(self, **_: Any) -> None:
        self.waited = 0.0

    async def search(self, query: str) -> str:
        """Searches the library.

        Args:
            query: The words to look for.
        """
        generator = random.Random(query)
        wait = generator.uniform(0, self.longest_wait)
        self.waited += wait
        await asyncio.sleep(wait)
        return "".join(generator.choices(_WORDS, k=self.result_words))


def is_agent(model: str) -> bool:
    """Of a shape's name, or its folder."""
    return Path(model).name in SHAPES


def episode_tokens(turns: int = TURNS, result_words: int = RESULT_WORDS) -> int:
    return turns * TURN_TOKENS + (turns - 1) * (FRAME_TOKENS + result_words)


def options(turns: int = TURNS, result_words: int = RESULT_WORDS) -> dict[str, Any]:
    """Those that both trainers have."""
    return {
        "max_tool_calling_iterations": turns - 1,
        "max_completion_length": episode_tokens(turns, result_words),
    }


def prompt_rows(count: int) -> list[dict[str, Any]]:
    generator = random.Random(0)
    texts = ("".join(generator.choices(_WORDS, k=workload.PROMPT_TOKENS)) for _ in range(count))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It also checks that the trainer has played the workload."""
    for messages, ids in zip(completions, completion_ids, strict=True):
        turns = sum(bool(message.get("tool_calls")) for message in messages)
        if len(ids) != episode_tokens(turns, len(messages[1]["content"].split())):
            raise RuntimeError(f"an episode of {len(ids)} tokens left the script: {messages}")
    return workload.reward(completion_ids)


def make_model(name: str, folder: Path) -> None:
    """Writes a model of one of `SHAPES`."""
    # Imported here so that the peer's side runs where zerodrift is not installed.
    root = Path(__file__).parents[1]
    sys.path += [str(root / "tools"), str(root / "tests" / "python")]
    import scripted_model
    from tool_templates import HERMES

    from zerodrift import _engine
    from zerodrift.text import Tokenizer

    places = range(TURN_TOKENS - len(_CALL))
    query = [_WORDS[place * _CHOICES : (place + 1) * _CHOICES] for place in places]
    turn = [[text] for text in _CALL[:2]] + query + [[text] for text in _CALL[2:]]
    states = [scripted_model.START, *map(str, range(1, len(turn))), scripted_model.START]
    script = {states[i]: dict.fromkeys(texts, states[i + 1]) for i, texts in enumerate(turn)}

    def route_by_token(weights: _engine.Weights) -> None:
        """Or the script's marks would send all tokens of one place to the same experts."""
        weights["model.embed_tokens.weight"] /= SHAPES[name]["initializer_range"]
        for key in weights:
            if key.endswith("mlp.gate.weight"):
                weights[key][:, : len(script)] = 0

    folder.mkdir(parents=True, exist_ok=True)
    _engine.create_model(str(folder), SHAPES[name], 0)
    policy = _engine.Policy(str(folder), {})
    policy.apply_weight_update(1, route_by_token)
    policy.save(str(folder))
    settings = _write_tokenizer(folder, SHAPES[name]["vocab_size"] - len(_CALL) + 1, HERMES)
    scripted_model.follow(folder, script, logit=32)
    # TRL knows only the templates that it has met.
    settings["response_template"] = Tokenizer(folder, folder).tool_format().response_template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_tokenizer(folder: Path, size: int, template: str) -> dict[str, Any]:
    """Each word of the workload is a token, as are the words and marks of the tool's schema."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers.utils import get_json_schema

    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    schema = json.dumps(get_json_schema(Library().search)["function"])
    text = f"system\nTools:\nuser\nassistant\ntool\n{schema}{''.join(_WORDS)}"
    special = ["<|pad|>", "<|im_start|>", END]
    pieces = [*special, *sorted(split.alphabet()), *(p for p, _ in split.pre_tokenize_str(text))]
    pieces = list(dict.fromkeys(pieces))
    pieces += [f"unused{index}" for index in range(len(pieces), size)]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"pad_token": special[0], "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return settings
