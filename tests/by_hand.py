"""Pieces for writing an update out by hand, in plain torch."""

import torch as th

WHOLE_BATCH = {"batch_size": None, "max_grad_norm": None, "normalize_advantage": False, "learning_rate": 3e-3}


def rows_of(buffer, *names):
    return [th.tensor(buffer.swap_and_flatten(getattr(buffer, name))).float().squeeze(-1) for name in names]


def clip_loss(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    return -th.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def assert_same_weights(actual, expected):
    th.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=2e-5)
