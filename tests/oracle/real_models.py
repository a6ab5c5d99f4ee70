"""Prints how far a released model's log-probs are from transformers', both in FP32.

PYTHONPATH=python ~/.cache/zerodrift/oracle/bin/python tests/oracle/real_models.py MODEL
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from zerodrift import _engine

CONVERSATIONS = [
    (
        "A baker has 7 trays of 12 rolls and sells 59. How many rolls are left?",
        "Seven trays of 12 rolls make 7 x 12 = 84 rolls. After selling 59, the baker has "
        "84 - 59 = 25 rolls left.\n#### 25",
    ),
    (
        "Write a Python function that reverses the words of a sentence.",
        '```python\ndef reverse(sentence):\n    return " ".join(sentence.split()[::-1])\n```\n'
        "It splits the sentence at spaces, reverses the list and joins it again.",
    ),
    (
        "Why is floating-point addition not associative?",
        "Each sum is rounded to the nearest number that the format can hold, so the result depends "
        "on which partial sums are formed. Adding 1 to 1e20 changes nothing, for example, and "
        "subtracting 1e20 afterwards gives 0; subtracting first gives 1. Voilà.",
    ),
]


def model_folder(model):
    if Path(model).is_dir():
        return str(model)
    return snapshot_download(
        model, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"
    )


def token_pairs(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = []
    for question, answer in CONVERSATIONS:
        # Some templates write today's date, unless there is a system message.
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        completion = tokenizer.encode(answer, add_special_tokens=False)
        pairs.append((prompt, [*completion, tokenizer.eos_token_id]))
    return pairs


@torch.no_grad()
def transformers_logprobs(folder, pairs):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = []
    for prompt, completion in pairs:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        rows.append(logits.double().log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(rows).numpy()


def differences(model, oracle=None):
    """For each token, our log-prob under `model` less transformers' under `oracle`."""
    folder, oracle_folder = model_folder(model), model_folder(oracle or model)
    pairs = token_pairs(oracle_folder)
    expected = transformers_logprobs(oracle_folder, pairs)
    return np.concatenate(_engine.Policy(folder, {}).score(pairs, {})) - expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--oracle", help="the model that transformers runs, if it is another")
    errors = differences(**vars(parser.parse_args()))
    rms = np.sqrt(np.square(errors).mean())
    print(f"{errors.size} tokens: largest difference {np.abs(errors).max():.1e}, RMS {rms:.1e}")
