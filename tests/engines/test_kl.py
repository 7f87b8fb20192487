"""Exact KL(old || new), one value a sample, as each engine computes it."""

import math

import numpy as np
import pytest
import torch as th
from torch import distributions as td

from sb3_ppo_variants.engines.eager.distributions import describe
from sb3_ppo_variants.engines.fused import layout
from sb3_ppo_variants.engines.fused.kernels import passes
from sb3_ppo_variants.engines.fused.kernels.jit import KERNELS


def torch_distribution(kind, outputs, log_std, groups):
    if kind == "gaussian":
        return td.Normal(outputs, log_std.exp().expand_as(outputs))
    if kind == "bernoulli":
        return td.Bernoulli(logits=outputs)
    return [td.Categorical(logits=logits) for logits in outputs.split(groups or outputs.shape[1], dim=1)]


def kl(engine, kind, old, new, old_log_std=(0.0,), new_log_std=(0.0,), groups=None):
    old, new, old_log_std, new_log_std = (np.array(x, np.float32) for x in (old, new, old_log_std, new_log_std))
    if engine == "torch":
        outputs = th.tensor(new, requires_grad=True)
        before = describe(torch_distribution(kind, th.tensor(old), th.tensor(old_log_std), groups))
        result = before.kl_to(describe(torch_distribution(kind, outputs, th.tensor(new_log_std), groups)))
        assert th.autograd.grad(result.sum(), outputs)[0].isfinite().all()
        return result.detach().numpy()
    KERNELS.load()
    head = np.array([getattr(layout, kind.upper()), 0, 0, 0, *(groups or [old.shape[1]])])
    if kind == "categorical":
        old, new = (
            describe(torch_distribution(kind, th.tensor(x), None, groups)).log_probs.numpy() for x in (old, new)
        )
    result = np.empty(len(old), np.float32)
    passes.kls(head, old, old_log_std[None], new, new_log_std[None], result)
    return result


def test_direction_is_old_to_new(engine):
    assert kl(engine, "gaussian", [[0]], [[0]], [0], [math.log(2)]) == pytest.approx([0.318], abs=1e-3)


def test_dimensions_are_summed(engine):
    assert kl(engine, "gaussian", [[0] * 3] * 2, [[1] * 3] * 2, [0] * 3, [0] * 3) == pytest.approx([1.5, 1.5])
    # From a fair coin to one that shows heads three times in four.
    one_coin = 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25)
    odds = math.log(3)
    assert kl(engine, "bernoulli", [[0] * 3], [[odds] * 3]) == pytest.approx([3 * one_coin], rel=1e-5)
    assert kl(engine, "categorical", [[0, 0]], [[odds, 0]]) == pytest.approx([one_coin], rel=1e-5)
    assert kl(engine, "categorical", [[0] * 4], [[odds, 0] * 2], groups=[2, 2]) == pytest.approx(
        [2 * one_coin], rel=1e-5
    )


def test_underflowing_probabilities_stay_finite(engine):
    assert kl(engine, "categorical", [[0, -80]], [[0, -120]]) == pytest.approx([0], abs=1e-20)
    assert kl(engine, "bernoulli", [[10]], [[17]]) == pytest.approx([2.724e-4], rel=1e-3)


def test_logits_masked_with_minus_infinity_count_for_nothing():
    masked = kl("torch", "categorical", [[0, 1, -np.inf]], [[1, 0, -np.inf]])
    assert masked == pytest.approx(kl("torch", "categorical", [[0, 1]], [[1, 0]]))


@pytest.mark.parametrize("kind", ["gaussian", "bernoulli", "categorical"])
def test_matches_torch_in_float64(engine, kind):
    rng = np.random.default_rng(0)
    (old, new), (old_log_std, new_log_std) = rng.normal(0, 2, (2, 50, 40)), rng.normal(0, 0.5, (2, 40))
    groups = [3, 36, 1] if kind == "categorical" else None
    p = torch_distribution(kind, th.tensor(old), th.tensor(old_log_std), groups)
    q = torch_distribution(kind, th.tensor(new), th.tensor(new_log_std), groups)
    expected = sum(map(td.kl_divergence, p, q)) if groups else td.kl_divergence(p, q).sum(1)
    np.testing.assert_allclose(kl(engine, kind, old, new, old_log_std, new_log_std, groups), expected, rtol=1e-5)
