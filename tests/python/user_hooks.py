"""One hook of each kind, as a user would write it."""

import numpy as np


def dapo(logprobs, old_logprobs, advantages, mask, **_):
    tokens = sum(one.sum() for one in mask)
    loss, gradients = 0.0, []
    for new, old, advantage, kept in zip(logprobs, old_logprobs, advantages, mask, strict=True):
        ratio = np.exp(new - old)
        plain, clipped = -ratio * advantage, -ratio.clip(0.8, 1.2) * advantage
        loss += (np.maximum(plain, clipped) * kept).sum() / tokens
        gradients.append(np.where(plain >= clipped, plain, 0) * kept / tokens)
    return loss, gradients


def decaying(rewards, completion_ids, **_):
    centred = (rewards - rewards.mean(axis=1, keepdims=True)).ravel()
    return [a * 0.5 ** np.arange(len(ids)) for a, ids in zip(centred, completion_ids, strict=True)]


def hardest_first(step, count, history):
    latest = {group["row"]: np.mean(group["rewards"]) for group in history}
    return sorted(range(6), key=lambda row: (latest.get(row, -1), (row + step) % 6))[:count]


def rarely(completion_ids, **_):
    """A reward that is equal in about half of the groups."""
    return [float(sum(ids) % 7 == 0) for ids in completion_ids]
