"""Samples with transformers in BF16, and writes the rows that `zerodrift audit` reads.

    python examples/sample_with_transformers.py > samples.jsonl
    zerodrift audit --model ibm-granite/granite-3.1-1b-a400m-instruct --dataset samples.jsonl

It needs PyTorch. The log-probs are those of the logits that each token was drawn from.
"""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = [
    "A train covers 84 km in 70 minutes. How far does it go in 3 hours? Think step by step.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Why is the sky blue at noon and red at sunset?",
    "Tell a short story about a lighthouse keeper.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--generations", type=int, default=4)
    parser.add_argument("--max_new_tokens", type=int, default=128)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    torch.manual_seed(0)
    for question in QUESTIONS:
        messages = [
            {"role": "system", "content": "Be helpful."},
            {"role": "user", "content": question},
        ]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(
            **inputs,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            num_return_sequences=arguments.generations,
            max_new_tokens=arguments.max_new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        scores = model.compute_transition_scores(
            output.sequences, output.logits, normalize_logits=True
        )
        for ids, logprobs in zip(
            output.sequences[:, len(prompt) :].tolist(), scores.tolist(), strict=True
        ):
            end = ids.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in ids else None
            row = {"prompt_ids": prompt, "completion_ids": ids[:end], "logprobs": logprobs[:end]}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
