"""The shared formulas, by hand and against autograd, as torch code and as compiled code."""

import numba
import numpy as np
import pytest
import torch as th

from sb3_ppo_variants.engines.fused import layout
from sb3_ppo_variants.engines.fused.kernels import elementary, losses
from sb3_ppo_variants.engines.interface import MinibatchStats
from sb3_ppo_variants.objectives import formulas
from sb3_ppo_variants.training.extensions.builtin import KLAdaptiveRate
from tests.helpers import small_model

compiled_policy_terms = numba.njit(losses.policy_terms)
compiled_value_terms = numba.njit(losses.value_terms)
COEFFICIENTS = {
    formulas.unclipped: (),
    formulas.clipped: (0.2,),
    formulas.kl_penalised: (3.0,),
    formulas.clipped_and_penalised: (0.2, 3.0),
    formulas.dual_clipped: (0.2, 1.6),
    formulas.asymmetric_clipped: (0.2, 0.28),
    formulas.simple: (0.2,),
}


def evaluate(path, formula, inputs, coefficients):
    if path == "torch":
        return [float(term) for term in formula(*th.tensor(inputs, dtype=th.float64), *coefficients)]
    loss = np.zeros(layout.COEFFICIENTS + 2)
    if formula in formulas.POLICY_FORMULAS:
        loss[layout.POLICY_FORMULA] = formulas.POLICY_FORMULAS.index(formula)
        loss[layout.COEFFICIENTS :] = (*coefficients, 0, 0)[:2]
        return list(compiled_policy_terms(loss, *map(float, inputs)))
    loss[layout.VALUE_FORMULA] = formulas.VALUE_FORMULAS.index(formula)
    (loss[layout.CLIP_RANGE_VF],) = coefficients
    return list(compiled_value_terms(loss, *map(float, inputs)))


@pytest.mark.parametrize("path", ["torch", "numba"])
@pytest.mark.parametrize(
    ("formula", "inputs", "expected"),
    [
        # (ratio, advantage, KL) -> (loss, slope in ratio, slope in KL)
        (formulas.unclipped, (1.5, 2, 0), (-3, -2, 0)),
        (formulas.clipped, (1.1, 2, 0), (-2.2, -2, 0)),
        (formulas.clipped, (1.5, 2, 0), (-2.4, 0, 0)),
        (formulas.clipped, (0.5, 2, 0), (-1, -2, 0)),
        (formulas.clipped, (1.5, -2, 0), (3, 2, 0)),
        (formulas.clipped, (0.5, -2, 0), (1.6, 0, 0)),
        (formulas.kl_penalised, (1.5, 2, 0.1), (-2.7, -2, 3)),
        (formulas.clipped_and_penalised, (1.1, 2, 0.1), (-1.9, -2, 3)),
        (formulas.clipped_and_penalised, (1.5, 2, 0.1), (-2.1, 0, 3)),
        (formulas.dual_clipped, (1.5, -2, 0), (3, 2, 0)),
        (formulas.dual_clipped, (4, -2, 0), (3.2, 0, 0)),
        (formulas.dual_clipped, (4, 2, 0), (-2.4, 0, 0)),
        (formulas.dual_clipped, (0.5, -2, 0), (1.6, 0, 0)),
        (formulas.asymmetric_clipped, (1.25, 2, 0), (-2.5, -2, 0)),
        (formulas.asymmetric_clipped, (1.5, 2, 0), (-2.56, 0, 0)),
        (formulas.asymmetric_clipped, (0.75, -2, 0), (1.6, 0, 0)),
        (formulas.simple, (1.2, 2, 0), (-2.2, 0, 0)),
        (formulas.simple, (1.4, 2, 0), (-2, 2, 0)),
        (formulas.simple, (0.8, -2, 0), (1.8, 0, 0)),
        # (value, old value, target) -> (loss, slope)
        (formulas.squared_error, (4, 5, 10), (36, -12)),
        (formulas.clamped_error, (4, 5, 10), (27.04, 0)),
        (formulas.max_error, (4, 5, 10), (36, -12)),
        (formulas.clamped_error, (6, 5, 10), (23.04, 0)),
        (formulas.max_error, (6, 5, 10), (23.04, 0)),
        (formulas.clamped_error, (5.1, 5, 10), (24.01, -9.8)),
        (formulas.max_error, (5.1, 5, 10), (24.01, -9.8)),
    ],
)
def test_values_worked_out_by_hand(path, formula, inputs, expected):
    assert evaluate(path, formula, inputs, COEFFICIENTS.get(formula, (0.2,))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [
        (3e-4, 0.021, 2e-4),
        (3e-4, 0.02, 3e-4),
        (3e-4, 0.005, 3e-4),
        (3e-4, 0.004, 4.5e-4),
        (9e-3, 0, 1e-2),
        (1.2e-5, 1, 1e-5),
    ],
)
def test_the_kl_adapted_rate_by_hand(rate, kl, expected):
    controller = KLAdaptiveRate()
    controller.setup(None, small_model(learning_rate=rate).trainer.settings)
    assert controller.actor_rate(rate, MinibatchStats(*[0.0] * 10)._replace(kl=kl)) == pytest.approx(expected)


def clamped(value, old, target):
    return (old + (value - old).clamp(-0.2, 0.2) - target) ** 2


TEXTBOOK = {
    formulas.unclipped: lambda r, a, kl: -r * a,
    formulas.clipped: lambda r, a, kl: -th.min(r * a, r.clamp(0.8, 1.2) * a),
    formulas.kl_penalised: lambda r, a, kl: 3 * kl - r * a,
    formulas.clipped_and_penalised: lambda r, a, kl: 3 * kl - th.min(r * a, r.clamp(0.8, 1.2) * a),
    formulas.dual_clipped: lambda r, a, kl: (
        -th.where(a < 0, th.max(x := th.min(r * a, r.clamp(0.8, 1.2) * a), 1.6 * a), x)
    ),
    formulas.asymmetric_clipped: lambda r, a, kl: -th.min(r * a, r.clamp(0.8, 1.28) * a),
    formulas.simple: lambda r, a, kl: a.abs() * (r - 1) ** 2 / 0.4 - r * a,
    formulas.squared_error: lambda value, old, target: (value - target) ** 2,
    formulas.clamped_error: clamped,
    formulas.max_error: lambda value, old, target: th.max((value - target) ** 2, clamped(value, old, target)),
}


@pytest.mark.parametrize("formula", formulas.POLICY_FORMULAS + formulas.VALUE_FORMULAS)
def test_losses_and_slopes_match_autograd_of_the_textbook_form(formula):
    inputs = (th.randn(300, 3, generator=th.Generator().manual_seed(0), dtype=th.float64) / 2).requires_grad_()
    is_policy = formula in formulas.POLICY_FORMULAS
    columns = (inputs[:, 0] + is_policy, inputs[:, 1], inputs[:, 2])
    coefficients = COEFFICIENTS.get(formula, (0.2,))
    loss = TEXTBOOK[formula](*columns)
    (slopes,) = th.autograd.grad(loss.sum(), inputs, retain_graph=True)
    expected = th.stack([loss, slopes[:, 0], slopes[:, 2]][: 2 + is_policy], 1).detach().numpy()

    for path in ("torch", "numba"):
        actual = [evaluate(path, formula, row, coefficients) for row in th.stack(columns, 1).tolist()]
        np.testing.assert_allclose(actual, expected, atol=1e-7)
    # The torch engine differentiates the formula itself.
    th.testing.assert_close(th.autograd.grad(formula(*columns, *coefficients)[0].sum(), inputs)[0], slopes)


@pytest.mark.parametrize(
    ("function", "exact", "negative_only"),
    [
        (elementary.tanh, np.tanh, False),
        (elementary.sigmoid, lambda x: np.exp(-np.logaddexp(0, -x)), False),
        (elementary.exp_negative, np.exp, True),
        (elementary.expm1_negative, np.expm1, True),
    ],
)
def test_elementary_functions_are_accurate_to_float32(function, exact, negative_only):
    magnitudes = np.concatenate([[0, np.inf], np.geomspace(1e-20, 1e38, 3000), np.linspace(0, 30, 6000)])
    points = (-magnitudes if negative_only else np.concatenate([magnitudes, -magnitudes])).astype(np.float32)
    compiled = numba.njit(function, fastmath={"contract"})
    np.testing.assert_allclose([compiled(x) for x in points], exact(points.astype(float)), rtol=3e-7, atol=1e-25)
    assert np.isnan(compiled(np.float32("nan")))
