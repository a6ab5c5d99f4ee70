"""One GRPO update by PyTorch: transformers' model, autograd and `torch.optim.AdamW`."""

import copy

import torch
from precision import forward_in
from snowball import Snowball
from tiny_models.draws import completions_of
from tiny_models.tensors import fuse, text_config
from tiny_models.updates import Update, is_frozen
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, Trainer


class Reference:
    """It runs each completion with its own copy of the prompt, on the text model of a wrapper."""

    def __init__(self, config, precision):
        self.config, self.precision = config, precision
        self.dtype = torch.float64 if precision == "float64" else torch.float32
        if config["model_type"] == "grug_moe":
            self.model = Snowball(config, {})
            return
        # Made within the precision, since RoPE's tables and some routers ask for FP32.
        with forward_in(precision):
            self.model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**copy.deepcopy(text_config(config))),
                dtype=self.dtype,
                attn_implementation="eager",
                experts_implementation="eager",
            )

    def load(self, weights):
        tensors = {
            name: torch.tensor(values, dtype=self.dtype).requires_grad_(
                not is_frozen(self.config, name)
            )
            for name, values in fuse(self.config, weights).items()
        }
        if isinstance(self.model, Snowball):
            self.model.weights = tensors
            return
        for name, tensor in stored_tensors(self.model).items():
            tensor.detach().copy_(tensors.pop(name).detach())
            tensor.grad = None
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

        parameters = stored_tensors(self.model)
        trained = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        gradients = {name: tensor.grad.numpy().copy() for name, tensor in trained.items()}
        norm = adamw_step(trained, decayed_names(self.model), options)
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


def stored_tensors(model):
    """Its parameters, and the buffers that its files hold."""
    tensors = dict(model.named_parameters())
    if isinstance(model, Snowball):
        return tensors
    saved = model.state_dict()
    return tensors | {name: buffer for name, buffer in model.named_buffers() if name in saved}


def decayed_names(model):
    if isinstance(model, Snowball):
        return {name for name, tensor in model.named_parameters() if tensor.ndim > 1}
    return set(Trainer.get_decay_parameter_names(None, model))


def adamw_step(tensors, decayed, options):
    """Clips and steps the named tensors, and returns the gradient's norm."""
    norm = torch.nn.utils.clip_grad_norm_(tensors.values(), options["max_grad_norm"])
    decay = options["weight_decay"]
    groups = [
        {"params": [tensors[name] for name in tensors if name in decayed], "weight_decay": decay},
        {
            "params": [tensors[name] for name in tensors if name not in decayed],
            "weight_decay": decay if options.get("weight_decay_all") else 0.0,
        },
    ]
    torch.optim.AdamW(groups, lr=options["learning_rate"], eps=options["adam_epsilon"]).step()
    return norm.item()
