"""Makes a randomly initialised model follow a script, so that it calls tools with no training.

A script is a Markov chain. Each token's embedding marks the state that follows it, and the head
gives a state's tokens almost all the probability. The layers keep their random weights, so they
cost what they would, and the context still moves every log-prob.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

from zerodrift import _engine

# By state, the text of each token that it may write, and the state after that token. A turn begins
# in START, which also follows every token that the script does not name.
Script = Mapping[str, Mapping[str, str]]
START = "start"

_MARK = 2.0  # the size of a state's mark in an embedding, per root of the width


def add_tokens(folder: Path, script: Script) -> dict[str, int]:
    """Gives each text of the script an id in a byte-level tokenizer.

    No merge leads to a new token, so encoding its text would give other ids than were sampled.
    """
    path = folder / "tokenizer.json"
    pipeline = json.loads(path.read_text())
    vocabulary = pipeline["model"]["vocab"]
    added = {token["content"]: token["id"] for token in pipeline["added_tokens"]}
    vocabulary |= added
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    ids = {}
    for text in (text for choices in script.values() for text in choices):
        spelling = text if text in added else spell(text)[0][0]
        ids[text] = vocabulary.setdefault(spelling, len(vocabulary))
    Tokenizer.from_str(json.dumps(pipeline)).save(str(path))
    return ids


def follow(folder: Path, script: Script, logit: float = 24.0) -> Path:
    """Rewrites the model and the tokenizer in `folder`. The model needs rows for the new tokens.

    A state's tokens get about this logit, and all others about 0.
    """
    ids, column = add_tokens(folder, script), {state: i for i, state in enumerate(script)}
    successors = {pair for choices in script.values() for pair in choices.items()}
    if len(successors) > len(ids):
        raise ValueError("a text must lead to the same state wherever it is written")

    def edit(weights: _engine.Weights) -> None:
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        root = math.sqrt(embedding.shape[1])
        after = np.full(len(embedding), column[START])
        head[:, : len(column)] = 0
        for state, choices in script.items():
            for text, successor in choices.items():
                after[ids[text]] = column[successor]
                head[ids[text], column[state]] = logit / root
        embedding[np.arange(len(embedding)), after] = _MARK * root

    policy = _engine.Policy(str(folder), {"threads": 1})
    policy.apply_weight_update(1, edit)
    policy.save(str(folder))
    return folder
