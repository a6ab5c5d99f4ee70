"""TRL's own GRPOTrainer, fed completions and rewards that it did not sample."""

import numpy as np
import torch
from datasets import Dataset
from safetensors.numpy import load_file
from tiny_models.draws import completions_of, random_weights
from tiny_models.files import write_model
from tiny_models.tensors import fuse
from tiny_models.variants import VARIANTS
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from workload import write_tokenizer

VARIANT = VARIANTS["qwen3_moe"]
EOS = VARIANT.config["eos_token_id"]


def write_tiny_model(folder):
    write_model(folder, VARIANT, random_weights(VARIANT, seed=0))
    write_tokenizer(folder, VARIANT.config["vocab_size"])


def replaying_trainer(folder, batches, reward_funcs, **options):
    """Each batch is a list of groups, and makes one micro-batch."""
    pending = iter(batches)

    def rollout(prompts, trainer):
        pairs = [(group, sample) for group in next(pending) for sample in group["completions"]]
        return {
            "prompt_ids": [group["prompt_ids"] for group, _ in pairs],
            "completion_ids": [sample["ids"] for _, sample in pairs],
            "logprobs": None,
        }

    settings = GRPOConfig(
        str(folder / "trl"),
        model_init_kwargs={"dtype": "float32", "experts_implementation": "eager"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        per_device_train_batch_size=len(completions_of(batches[0])),
        **{"router_aux_loss_coef": 0.0, **options},
    )
    trainer = GRPOTrainer(
        model=str(folder),
        reward_funcs=reward_funcs,
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": "w3"}] * sum(map(len, batches))),
        rollout_func=rollout,
    )
    # TRL counts a completion whose last token is the padding token as finished.
    trainer.processing_class.pad_token_id = EOS
    return trainer


def assert_same_weights(variant, final_folder, model):
    """Each of our tensors is within 1e-4 of how far TRL moved it from the seeded start."""
    start = fuse(variant.config, random_weights(variant, seed=0))
    final = fuse(variant.config, load_file(final_folder / "model.safetensors"))
    for name, parameter in model.named_parameters():
        expected = parameter.detach().numpy()
        moved = np.linalg.norm(expected - start[name])
        assert np.linalg.norm(final[name] - expected) <= 1e-4 * moved, name


def at_logprobs(trainer, logprobs, mask):
    """Has TRL work its loss out at these padded log-probs, in FP64. Gradients flow as before."""
    forward = trainer._get_per_token_logps_and_entropies

    def moved(*args, **kwargs):
        own, *rest = forward(*args, **kwargs)
        assert (logprobs - own)[mask].abs().max() < 5e-6
        return logprobs.double() + (own - own.detach()), *rest

    trainer._get_per_token_logps_and_entropies = moved


def trl_gradients(folder, groups, logprobs=None, **options):
    """TRL's advantages, loss, metrics and gradients for groups as `probe_update` takes them."""
    completions = completions_of(groups)

    def given(**_):
        return [completion["reward"] for completion in completions]

    trainer = replaying_trainer(folder, [groups], given, **options)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "w3"} for _ in completions])
    for ours, theirs in (("logprobs", "old"), ("reference_logprobs", "ref")):
        rows = [torch.tensor(completion[ours]) for completion in completions]
        inputs[f"{theirs}_per_token_logps"] = pad_sequence(rows, batch_first=True)
    if logprobs is not None:
        rows = torch.tensor(logprobs).split([len(completion["ids"]) for completion in completions])
        at_logprobs(trainer, pad_sequence(rows, batch_first=True), inputs["completion_mask"].bool())
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    gradients = {name: tensor.grad.numpy() for name, tensor in trainer.model.named_parameters()}
    return inputs["advantages"].numpy(), metrics | {"loss": loss.item()}, gradients
