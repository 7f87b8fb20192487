"""Whole passes over a rollout or a minibatch, one call each. Networks take rows in chunks that fit ``work``."""

import math

import numpy as np

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import heads, losses, network
from sb3_ppo_variants.engines.fused.kernels.elementary import ONE, ZERO
from sb3_ppo_variants.engines.fused.kernels.jit import (
    DoubleMatrix,
    DoubleVector,
    IntegerMatrix,
    IntegerVector,
    Matrices,
    Matrix,
    Vector,
    helper,
    kernel,
)
from sb3_ppo_variants.objectives.loss import ACTOR, CRITIC


@helper
def _take(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """An empty table stays empty."""
    taken = np.empty((len(rows) if len(table) else 0, table.shape[1]), np.float32)
    for i in range(len(taken)):
        for j in range(table.shape[1]):
            taken[i, j] = table[rows[i], j]
    return taken


@helper
def _put(source: np.ndarray, table: np.ndarray, first_row: int) -> None:
    for i in range(len(source)):
        for j in range(table.shape[1]):
            table[first_row + i, j] = source[i, j]


@helper
def _distribution(
    actor: np.ndarray, head: np.ndarray, weights: np.ndarray, work: np.ndarray, features: np.ndarray, masks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parameters and log standard deviations, and the last hidden layer."""
    parameters = network.forward(actor, weights, features, work)
    heads.to_parameters(head, parameters, masks)
    latent = network.inputs_of_last(actor, features, work)
    return parameters, heads.log_stds(head, weights, latent), latent


@kernel()
def act(
    actor: DoubleMatrix,
    head: IntegerVector,
    weights: Vector,
    work: Matrix,
    bounds: Matrix,
    noise: DoubleMatrix,
    actions: Matrix,
    log_probs: Vector,
    clipped_actions: Matrix,
    integer_actions: IntegerMatrix,
    features: Matrix,
    masks: Matrix,
    sde_matrices: Matrices,
    first_row: int,
) -> bool:
    """Fill the four tables after ``noise`` from ``first_row`` on. False means that the distribution was not finite.

    Without ``noise`` the actions are the modes, plus gSDE's noise if ``sde_matrices`` has any. Either of the tables of
    actions for the env may be empty.
    """
    finite = True
    for start in range(0, len(features), len(work)):
        stop = min(start + len(work), len(features))
        parameters, log_std, latent = _distribution(actor, head, weights, work, features[start:stop], masks[start:stop])
        first, last = first_row + start, first_row + stop
        chosen = actions[first:last]
        if len(noise):
            heads.sample(head, parameters, log_std, noise[first:last], chosen)
        else:
            heads.mode(head, parameters, chosen)
        if len(sde_matrices):
            heads.explore(latent, sde_matrices, start, chosen)
        heads.log_probs(head, parameters, log_std, chosen, log_probs[first:last])
        for row in range(first, last):
            finite &= math.isfinite(log_probs[row])
            for dim in range(clipped_actions.shape[1]):
                clipped_actions[row, dim] = min(max(actions[row, dim], bounds[0, dim]), bounds[1, dim])
            for dim in range(integer_actions.shape[1]):
                integer_actions[row, dim] = int(actions[row, dim])
    return finite


@kernel()
def outputs(layers: DoubleMatrix, weights: Vector, work: Matrix, features: Matrix, group: int, out: Matrix) -> None:
    """Gives the same bits as a call for each ``group`` of rows."""
    for first in range(0, len(features), group):
        for start in range(first, min(first + group, len(features)), len(work)):
            chunk = features[start : min(start + len(work), first + group)]
            _put(network.forward(layers, weights, chunk, work), out, start)


@kernel()
def distributions(
    actor: DoubleMatrix,
    head: IntegerVector,
    weights: Vector,
    work: Matrix,
    features: Matrix,
    masks: Matrix,
    actions: Matrix,
    all_parameters: Matrix,
    all_log_stds: Matrix,
    log_probs: Vector,
) -> None:
    """Fill the last three."""
    for start in range(0, len(features), len(work)):
        stop = start + len(work)
        parameters, log_std, _ = _distribution(actor, head, weights, work, features[start:stop], masks[start:stop])
        heads.log_probs(head, parameters, log_std, actions[start:stop], log_probs[start:stop])
        _put(parameters, all_parameters, start)
        _put(log_std, all_log_stds, start if head[at.SDE_COLUMNS] else 0)


@kernel()
def kls(head: IntegerVector, old: Matrix, old_log_std: Matrix, new: Matrix, log_std: Matrix, out: Vector) -> None:
    heads.kls(head, old, old_log_std, new, log_std, out)


@kernel(nogil=True)
def compute_gradients(
    actor: DoubleMatrix,
    head: IntegerVector,
    weights: Vector,
    work: Matrix,
    critic: DoubleMatrix,
    all_masks: Matrix,
    samples: Matrix,
    all_actions: Matrix,
    all_old_parameters: Matrix,
    all_old_log_stds: Matrix,
    loss: DoubleVector,
    gradients: Vector,
    all_features: Matrix,
    minibatch: IntegerVector,
    gathered: int,
    parts: int,
) -> tuple[float, float, float, float, float, float, float, float]:
    """Fill the ``gradients`` of ``parts``, and return the minibatch's means in ``MinibatchStats``' order.

    ``all_old_parameters`` is empty if no KL is needed. If ``gathered``, ``all_features`` holds the minibatch alone.
    """
    share, reverse = 1 / len(minibatch), loss[at.REVERSE_KL] != 0
    normalisation = losses.advantage_shift_and_scale(loss, samples[at.ADVANTAGE], minibatch)
    policy_loss = value_loss = entropy = approx_kl = n_clipped = n_values_clipped = kl = 0.0
    for start in range(0, len(minibatch), len(work)):
        rows, adding = minibatch[start : start + len(work)], start > 0
        size = len(rows)
        features = all_features[start : start + size] if gathered else _take(all_features, rows)
        if parts & ACTOR:
            new, log_std, latent = _distribution(actor, head, weights, work, features, _take(all_masks, rows))
            actions = _take(all_actions, rows)
            log_probs, sample_kls = np.empty(size, np.float32), np.empty(size, np.float32)
            heads.log_probs(head, new, log_std, actions, log_probs)
            if len(all_old_parameters):
                old = _take(all_old_parameters, rows)
                old_log_std = _take(all_old_log_stds, rows) if head[at.SDE_COLUMNS] else all_old_log_stds
                if reverse:
                    heads.kls(head, new, log_std, old, old_log_std, sample_kls)
                else:
                    heads.kls(head, old, old_log_std, new, log_std, sample_kls)
            else:
                old, old_log_std = new, log_std
                for i in range(size):
                    sample_kls[i] = 0
            sums = losses.policy_loss(loss, samples, rows, share, normalisation, log_probs, sample_kls)
            policy_loss, approx_kl = policy_loss + sums[0], approx_kl + sums[1]
            n_clipped, kl = n_clipped + sums[2], kl + sums[3]

            d_entropy = np.float32(-loss[at.ENT_COEF] * share)
            d_outputs, d_log_std = network.slopes_of(work, actor[-1], size), np.empty(log_std.shape, np.float32)
            entropy += heads.backward(
                head,
                old,
                old_log_std,
                new,
                log_std,
                actions,
                log_probs,
                sample_kls,
                d_entropy,
                reverse,
                d_outputs,
                d_log_std,
            )
            if head[at.DISTRIBUTION] == at.GAUSSIAN:
                heads.log_std_backward(head, weights, latent, log_std, d_log_std, gradients, adding)
            if actor[-1, at.ACTIVATION] == at.TANH:  # a bounded mean
                for i in range(size):
                    for j in range(new.shape[1]):
                        d_outputs[i, j] *= ONE - new[i, j] * new[i, j]
            network.backward(actor, weights, features, work, gradients, adding)

        if parts & CRITIC:
            values = network.forward(critic, weights, features, work)
            d_values = network.slopes_of(work, critic[-1], size)
            total, count = losses.value_loss(loss, samples, rows, share, values, d_values)
            value_loss, n_values_clipped = value_loss + total, n_values_clipped + count
            network.backward(critic, weights, features, work, gradients, adding)
    return (
        share * (policy_loss - loss[at.ENT_COEF] * entropy + loss[at.VF_COEF] * value_loss),
        share * policy_loss,
        share * value_loss,
        -share * entropy,
        share * approx_kl,
        share * n_clipped,
        share * n_values_clipped,
        share * kl,
    )


@kernel()
def advantages(
    rewards: Matrix,
    values: Matrix,
    episode_starts: Matrix,
    last_values: Vector,
    last_dones: Vector,
    gamma: float,
    gae_lambda: float,
    out: Matrix,
) -> None:
    """Generalised advantage estimation (Schulman et al. 2016). The matrices are steps by envs."""
    n_steps, n_envs = rewards.shape
    discount, decay = np.float32(gamma), np.float32(gamma * gae_lambda)
    for step in range(n_steps - 1, -1, -1):
        last = step == n_steps - 1
        for env in range(n_envs):
            goes_on = ONE - (last_dones[env] if last else episode_starts[step + 1, env])
            next_value = last_values[env] if last else values[step + 1, env]
            next_advantage = ZERO if last else out[step + 1, env]
            error = rewards[step, env] + discount * next_value * goes_on - values[step, env]
            out[step, env] = error + decay * goes_on * next_advantage
