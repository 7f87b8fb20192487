"""Whole passes through the actor and the critic, one call each."""

import math

import numpy as np
from numba import float32, float64, int64

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import heads, losses, network
from sb3_ppo_variants.engines.fused.kernels.jit import helper, kernel

Array = np.ndarray
_VECTOR, _MATRIX, _LAYERS, _INTEGERS = float32[::1], float32[:, ::1], float64[:, ::1], int64[::1]
# Every pass begins with these: actor, critic, head, weights, work, features and masks.
_POLICY = (_LAYERS, _LAYERS, _INTEGERS, _VECTOR, _VECTOR, _MATRIX, _MATRIX)


@helper
def _take(table: Array, rows: Array) -> Array:
    taken = np.empty((len(rows), table.shape[1]), np.float32)
    for i in range(len(rows)):
        for j in range(table.shape[1]):
            taken[i, j] = table[rows[i], j]
    return taken


@kernel(*_POLICY, float64[:, ::1], _MATRIX, _MATRIX, _VECTOR)
def act(
    actor: Array,
    critic: Array,
    head: Array,
    weights: Array,
    work: Array,
    features: Array,
    masks: Array,
    noise: Array,
    actions: Array,
    values: Array,
    log_probs: Array,
) -> bool:
    """Fill ``actions``, ``values`` and ``log_probs``. False means that the distribution was not finite."""
    log_std = weights[head[at.LOG_STD_OFFSET] :]
    parameters = network.forward(actor, weights, features, work)
    heads.to_parameters(head, parameters, masks)
    heads.sample(head, parameters, log_std, noise, actions)
    heads.log_probs(head, parameters, log_std, actions, log_probs)
    estimates = network.forward(critic, weights, features, work)
    finite = True
    for row in range(len(values)):
        values[row, 0] = estimates[row, 0]
        finite &= math.isfinite(log_probs[row])
    return finite


@kernel(_LAYERS, _VECTOR, _VECTOR, _MATRIX)
def outputs(layers: Array, weights: Array, work: Array, features: Array) -> Array:
    """One network's outputs: a view of ``work`` that does not keep it alive, so copy it at once."""
    return network.forward(layers, weights, features, work)


@kernel(_INTEGERS, _MATRIX, _MATRIX)
def to_parameters(head: Array, actor_outputs: Array, masks: Array) -> None:
    heads.to_parameters(head, actor_outputs, masks)


@kernel(_INTEGERS, _MATRIX, _VECTOR, _MATRIX, _VECTOR, _VECTOR)
def kls(head: Array, old: Array, old_log_std: Array, new: Array, log_std: Array, out: Array) -> None:
    heads.kls(head, old, old_log_std, new, log_std, out)


@kernel(*_POLICY, _INTEGERS, _MATRIX, _MATRIX, _MATRIX, _VECTOR, float64[::1], _VECTOR)
def compute_gradients(
    actor: Array,
    critic: Array,
    head: Array,
    weights: Array,
    work: Array,
    features: Array,
    masks: Array,
    rows: Array,
    samples: Array,
    all_actions: Array,
    all_old_parameters: Array,
    old_log_std: Array,
    loss: Array,
    gradients: Array,
) -> tuple[float, float, float, float, float, float]:
    """Fill ``gradients`` for the minibatch ``rows``, and return its statistics in ``MinibatchStats``' order.

    ``features`` and ``masks`` hold those rows only. ``all_old_parameters`` is empty if the objective needs no KL.
    """
    size = len(rows)
    log_std = weights[head[at.LOG_STD_OFFSET] :]
    actions = _take(all_actions, rows)
    log_probs, sample_kls = np.empty(size, np.float32), np.empty(size, np.float32)

    new = network.forward(actor, weights, features, work)
    heads.to_parameters(head, new, masks)
    heads.log_probs(head, new, log_std, actions, log_probs)
    if len(all_old_parameters):
        old = _take(all_old_parameters, rows)
        heads.kls(head, old, old_log_std, new, log_std, sample_kls)
    else:
        old, old_log_std = new, log_std
        for i in range(size):
            sample_kls[i] = 0
    policy_loss, approx_kl, clip_fraction = losses.policy_loss(loss, samples, rows, log_probs, sample_kls)
    d_entropy = np.float32(-loss[at.ENT_COEF] / size)
    d_outputs, d_log_std = network.slopes_of(work, actor[-1], size), gradients[head[at.LOG_STD_OFFSET] :]
    entropy = heads.backward(
        head, old, old_log_std, new, log_std, actions, log_probs, sample_kls, d_entropy, d_outputs, d_log_std
    )
    network.backward(actor, weights, features, work, gradients)

    values = network.forward(critic, weights, features, work)
    d_values = network.slopes_of(work, critic[-1], size)
    value_loss, value_clip_fraction = losses.value_loss(loss, samples, rows, values, d_values)
    network.backward(critic, weights, features, work, gradients)
    return policy_loss, value_loss, -entropy / size, approx_kl, clip_fraction, value_clip_fraction
