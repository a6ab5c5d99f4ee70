"""The step of `bench_cuda step`, as plain PyTorch and transformers take it.

The weights are FP32 under BF16 autocast, as in TRL, and each prompt's group is a micro-batch.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny and on the CPU, as a check")
    small = parser.parse_args().small
    device = torch.device("cpu" if small else "cuda")
    layers, prompts, generations, length = (1, 2, 2, 4) if small else (24, 8, 8, 128)
    config = Qwen3MoeConfig(
        vocab_size=64 if small else 49152,
        hidden_size=16 if small else 1024,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=64,
        num_experts=32,
        num_experts_per_tok=8,
        moe_intermediate_size=16 if small else 512,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    ids = torch.arange(prompts * length, device=device).view(prompts, length)
    ids = ids.repeat_interleave(generations, dim=0)

    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            sampled = model.eval().generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                top_k=0,
                max_new_tokens=length,
            )
        for group in sampled.split(generations):
            rewards = group[:, -1:].float()
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            with torch.autocast(device.type, torch.bfloat16):
                logits = model.train()(group[:, :-1], logits_to_keep=length, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(-1, group[:, length:, None])[..., 0]
            ratios = (logprobs - logprobs.detach()).exp()
            (-(ratios * advantages).mean() / prompts).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        next(model.parameters()).sum().item()  # Waits for the GPU.
        times.append(time.perf_counter() - start)
        print(f"step {len(times)}: {times[-1]:.3f} s", flush=True)
    print(f"PyTorch {torch.__version__}: {statistics.median(times[1:]):.3f} s a step")


if __name__ == "__main__":
    main()
