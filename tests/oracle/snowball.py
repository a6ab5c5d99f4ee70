"""Snowball (`grug_moe`) in plain PyTorch, from its equations. transformers does not have it."""

from types import SimpleNamespace

import torch
from torch.nn.functional import linear, silu


def unit(x, epsilon):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def feed_forward(x, gate, up, down):
    return linear(silu(linear(x, gate)) * linear(x, up), down)


class Snowball:
    """As much of a transformers model's interface as the oracle uses."""

    def __init__(self, config, weights):
        self.config = SimpleNamespace(**{"qk_mult_long_scale": 1.0, **config})
        self.weights = weights

    def named_parameters(self):
        return self.weights.items()

    def __call__(self, input_ids, **_):
        """Padding is on the right, where causal attention never sees it."""
        layers = self.config.num_hidden_layers
        h = self.weights["model.embed_tokens.weight"][input_ids]
        h = self.norm(h, "model.embed_norm", "model.embed_gated_norm")
        for layer in range(layers):
            at = f"model.layers.{layer}"
            a = self.norm(h, f"{at}.input_layernorm", f"{at}.attn_gated_norm")
            h = h + self.attention(a, f"{at}.self_attn", long=layer % 4 == 3 or layer == layers - 1)
            m = self.norm(h, f"{at}.post_attention_layernorm", f"{at}.mlp_gated_norm")
            shared = feed_forward(m, *self.projections(f"{at}.shared_expert"))
            h = h + (self.experts(m, f"{at}.mlp") + shared)
        h = self.norm(h, "model.norm", "model.final_gated_norm")
        return SimpleNamespace(logits=self.project(h, "lm_head"))

    def project(self, x, name):
        return linear(x, self.weights[f"{name}.weight"])

    def projections(self, name):
        return [self.weights[f"{name}.{part}_proj.weight"] for part in ("gate", "up", "down")]

    def norm(self, x, gain, gate):
        u = self.weights[f"{gain}.weight"] * unit(x, self.config.rms_norm_eps)
        narrow = silu(self.project(u, f"{gate}.down_proj"))
        return u * torch.sigmoid(self.project(narrow, f"{gate}.up_proj"))

    def rotate(self, x):
        """Turns the first half of each head, pairing coordinate c with c + n."""
        n = self.config.head_dim // 4
        frequencies = self.config.rope_theta ** -(torch.arange(n) / n)
        angles = torch.arange(x.shape[-2])[:, None] * frequencies
        first, second, rest = x.split([n, n, 2 * n], dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

    def attention(self, a, at, long):
        config = self.config

        def heads(name):
            x = self.project(a, f"{at}.{name}").unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            return x.repeat_interleave(config.num_attention_heads // x.shape[1], dim=1)

        q, k, v = unit(heads("q_proj"), 1e-6), unit(heads("k_proj"), 1e-6), heads("v_proj")
        positions = torch.arange(a.shape[1])
        age = positions[:, None] - positions
        visible = age >= 0
        if long:
            q = q * (config.qk_mult * config.qk_mult_long_scale)
        else:
            q, k = self.rotate(q) * config.qk_mult, self.rotate(k)
            visible &= age < config.sliding_window
        scores = q @ k.mT / config.head_dim**0.5
        y = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v
        # Exclusive self-attention: take out the part along the token's own value.
        z = y - (y * v).sum(-1, keepdim=True) / (v.square().sum(-1, keepdim=True) + 1e-6) * v
        gate = 2 * torch.sigmoid(self.project(a, f"{at}.attn_gate"))
        return self.project((gate[..., None] * z.transpose(1, 2)).flatten(2), f"{at}.o_proj")

    def experts(self, m, at):
        logits = self.project(m, f"{at}.router")
        biased = logits + self.weights[f"{at}.router.bias"]
        order = biased.argsort(dim=-1, descending=True, stable=True)
        chosen = order[..., : self.config.num_experts_per_tok]
        scores = torch.sigmoid(logits.gather(-1, chosen))
        shares = 2.5 * scores / (scores.sum(-1, keepdim=True) + 1e-9)
        # Every expert sees every token, so that no dispatch can be wrong.
        experts = zip(*self.projections(f"{at}.experts"), strict=True)
        outputs = torch.stack([feed_forward(m, *expert) for expert in experts], dim=-2)
        return (shares[..., None] * outputs.take_along_dim(chosen[..., None], dim=-2)).sum(-2)
