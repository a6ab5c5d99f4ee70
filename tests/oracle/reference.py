"""One GRPO update by PyTorch: transformers' model, autograd and `torch.optim.AdamW`."""

import copy

import torch
from precision import forward_in
from snowball import Snowball
from tiny_models.draws import completions_of
from tiny_models.tensors import fuse
from tiny_models.updates import Update, is_frozen
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM


class Reference:
    """It runs each completion with its own copy of the prompt."""

    def __init__(self, config, precision):
        self.config, self.precision = config, precision
        self.dtype = torch.float64 if precision == "float64" else torch.float32
        if config["model_type"] == "grug_moe":
            self.model = Snowball(config, {})
            return
        settings = AutoConfig.for_model(**copy.deepcopy(config))
        self.model = AutoModelForCausalLM.from_config(
            settings, dtype=self.dtype, attn_implementation="eager", experts_implementation="eager"
        )
        with forward_in(precision):
            self.model.model.rotary_emb = type(self.model.model.rotary_emb)(settings)

    def load(self, weights):
        tensors = {
            name: torch.tensor(values, dtype=self.dtype, requires_grad=not is_frozen(name))
            for name, values in fuse(self.config, weights).items()
        }
        if isinstance(self.model, Snowball):
            self.model.weights = tensors
            return
        for name, parameter in self.model.named_parameters():
            parameter.detach().copy_(tensors.pop(name).detach())
            parameter.grad = None
        assert not tensors, f"transformers has no place for {list(tensors)}"

    def forward(self, group, **switches):
        """Each completion's log-probs, and the model's output."""
        prompt = group["prompt_ids"]
        rows = [torch.tensor(prompt + completion["ids"]) for completion in group["completions"]]
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        ids = pad_sequence(rows, batch_first=True)
        with forward_in(self.precision):
            output = self.model(input_ids=ids, attention_mask=mask, use_cache=False, **switches)
        distributions = output.logits.to(self.dtype).log_softmax(-1)
        scored = distributions[:, :-1].gather(-1, ids[:, 1:, None])[..., 0]
        return [scored[i, len(prompt) - 1 : len(row) - 1] for i, row in enumerate(rows)], output

    @torch.no_grad()
    def logprobs(self, groups):
        return torch.cat([row for group in groups for row in self.forward(group)[0]]).numpy()

    def update(self, options, groups):
        assert options["loss_type"] == "grpo", "the other objectives are checked against TRL"
        balance = options.get("router_aux_loss_coef", 0)
        switches = {"output_router_logits": True} if balance else {}
        logprobs, outputs = [], []
        for group in groups:
            rows, output = self.forward(group, **switches)
            logprobs += rows
            outputs.append(output)
        loss = torch.stack(list(map(clipped_loss, logprobs, completions_of(groups)))).mean()
        if balance:
            loss = loss + balance * torch.stack([output.aux_loss for output in outputs]).mean()
        loss.backward()

        parameters = dict(self.model.named_parameters())
        trained = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        gradients = {name: tensor.grad.numpy().copy() for name, tensor in trained.items()}
        norm = adamw_step(list(trained.values()), options)
        return Update(
            logprobs=torch.cat(logprobs).detach().numpy(),
            loss=loss.item(),
            gradients=gradients,
            updated={name: tensor.detach().numpy().copy() for name, tensor in parameters.items()},
            metrics={"grad_norm": norm},
        )


def clipped_loss(logprobs, completion):
    ratio = (logprobs - logprobs.new_tensor(completion["logprobs"])).exp()
    advantage = completion["advantage"]
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def adamw_step(tensors, options):
    """Clips and steps, and returns the gradient's norm. Vectors are the biases and norm gains."""
    norm = torch.nn.utils.clip_grad_norm_(tensors, options["max_grad_norm"])
    decay = options["weight_decay"]
    groups = [
        {"params": [tensor for tensor in tensors if tensor.ndim > 1], "weight_decay": decay},
        {
            "params": [tensor for tensor in tensors if tensor.ndim == 1],
            "weight_decay": decay if options.get("weight_decay_all") else 0.0,
        },
    ]
    torch.optim.AdamW(groups, lr=options["learning_rate"], eps=options["adam_epsilon"]).step()
    return norm.item()
