import pytest
from stable_baselines3.common.utils import LinearSchedule

from sb3_ppo_variants import PPOVariant
from tests.helpers import Calls, assert_identical, logs_of, noise_env, small_model

DECAYING = {
    "learning_rate": LinearSchedule(1e-3, 0, 1),
    "clip_range": LinearSchedule(0.2, 0, 1),
    "ent_coef": LinearSchedule(0.1, 0, 1),
    "objective": "fixed_kl",
    "objective_kwargs": {"kl_coef": LinearSchedule(10, 0, 1)},
}


def scheduled(model):
    logs = logs_of(model)
    return [logs[f"train/{key}"] for key in ("learning_rate", "clip_range", "ent_coef", "kl_coef")]


def test_progress_never_goes_below_zero():
    asked = []

    def schedule(progress):
        asked.append(progress)
        return 1e-3 * progress

    kwargs = dict.fromkeys(["learning_rate", "clip_range", "clip_range_vf", "ent_coef"], schedule)
    with pytest.warns(UserWarning, match="clipped"):
        small_model(objective="fixed_kl", objective_kwargs={"kl_coef": schedule}, **kwargs).learn(150)
    assert min(asked) == 0


@pytest.mark.slow
def test_a_run_in_pieces_is_the_run_in_one_call(engine, tmp_path):
    whole = small_model(engine=engine, **DECAYING).learn(640)
    pieces = small_model(engine=engine, **DECAYING)
    for piece in range(1, 11):
        pieces.learn(64, reset_num_timesteps=False, total_budget=640 if piece == 1 else None)
        remaining = 1 - piece / 10
        assert scheduled(pieces) == pytest.approx([1e-3 * remaining, 0.2 * remaining, 0.1 * remaining, 10 * remaining])
        if piece == 4:
            pieces.save(tmp_path / "model")
            pieces = PPOVariant.load(tmp_path / "model", pieces.env, device="cpu", force_reset=False)
    assert_identical(pieces, whole)


def test_a_spent_budget_lapses():
    model = small_model(**DECAYING).learn(64, total_budget=64)
    model.learn(192, Calls(lambda callback: callback.n_calls <= 32), reset_num_timesteps=False)
    assert scheduled(model)[0] == pytest.approx(5e-4)


def test_restarting_a_budgeted_run_warns():
    model = small_model().learn(64, total_budget=640)
    with pytest.warns(UserWarning, match="reset_num_timesteps=False"):
        model.learn(64, total_budget=640)


def test_kl_coef_is_what_the_next_update_uses():
    model, announced = small_model(**DECAYING), []
    assert model.objective.kl_coef == 10
    model.learn(128, Calls(on_rollout_end=lambda _: announced.append(model.objective.kl_coef)), total_budget=256)
    assert [*announced, model.objective.kl_coef] == [7.5, 5, 2.5]


def test_settings_assigned_by_a_callback_take_effect(engine):
    def assign(callback):
        callback.model.ent_coef, callback.model.clip_range, callback.model.objective.kl_coef = 0.3, lambda _: 0.1, 7

    assigned = small_model(engine=engine, objective="fixed_kl").learn(64, Calls(on_rollout_end=assign))
    given = small_model(engine=engine, objective="fixed_kl", objective_kwargs={"kl_coef": 7}, ent_coef=0.3).learn(64)
    assert_identical(assigned, given)
    assert logs_of(assigned)["train/clip_range"] == 0.1


@pytest.mark.parametrize("bad", [-1e-3, float("nan")])
def test_a_schedule_that_goes_wrong_is_named(bad):
    model = small_model(noise_env(), learning_rate=lambda progress: 1e-3 if progress > 0.6 else bad)
    with pytest.raises(ValueError, match=r"learning_rate .* at progress_remaining=0\.5"):
        model.learn(128)
