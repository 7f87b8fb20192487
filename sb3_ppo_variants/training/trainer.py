"""All of a model's training that Stable-Baselines3 knows nothing of: its state, and what goes on around the loops."""

import math
import warnings
from dataclasses import replace
from functools import partial
from operator import attrgetter, is_not
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.checks import POSITIVE, check_number
from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.interface import Engine
from sb3_ppo_variants.engines.selection import EngineSelector
from sb3_ppo_variants.envs.actions import require_masks
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.objectives.builtin import Objective, pack_objective, unpack_objective
from sb3_ppo_variants.objectives.formulas import VALUE_CLIP_MODES, squared_error
from sb3_ppo_variants.objectives.loss import OLD_POLICY, EntropyTerm, Loss, PolicyTerm, Term, ValueTerm
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.extensions.builtin import load_states, name_of, set_up, states_of
from sb3_ppo_variants.training.randomness import RandomStreams, derived_seed, globals_preserved
from sb3_ppo_variants.training.ranks import Ranks, join_ranks
from sb3_ppo_variants.training.returns import UNSCALED, ReturnScale, RolloutEnds, Targets
from sb3_ppo_variants.training.rollout import Audience, Model, run_rollout
from sb3_ppo_variants.training.settings import RULES, Settings, check_batch_sizes
from sb3_ppo_variants.training.team import GradientExchange, Team, weight_share
from sb3_ppo_variants.training.update import UpdatePlan, UpdateReport, run_update

# The share of clipped values above which the critic is mostly held back.
_HEAVY_VALUE_CLIPPING = 0.5
_read_settings = attrgetter(*RULES)


class Trainer:
    """The policy, the buffer and the settings stay the model's attributes, since users change them there."""

    settings: Settings

    def __init__(self, objective: Objective, extensions: list[Extension]) -> None:
        self.objective, self.extensions = objective, extensions
        self.return_scale = UNSCALED
        #: The length of a run that is split over several calls of ``learn``.
        self.total_budget: float | None = None
        self.streams = RandomStreams()
        self.team: Team | None = None
        self.rollout_ends: RolloutEnds | None = None
        self._engines = EngineSelector()
        self._warned_of_clipping = False

    def state_dict(self) -> dict[str, Any]:
        """All that has changed in training, for a saved model, for the other ranks and for a fine-tuned run."""
        return {
            "objective": pack_objective(self.objective),
            "extension_states": states_of(self.extensions),
            "return_scale": self.return_scale,
            "total_budget": self.total_budget,
            "random_streams": self.streams.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A part that is missing stays as it is."""
        if state.get("objective"):
            self.objective = unpack_objective(state["objective"])
        load_states(self.extensions, state.get("extension_states") or [])
        self.return_scale = ReturnScale(*state.get("return_scale") or self.return_scale)
        self.total_budget = state.get("total_budget", self.total_budget)
        if state.get("random_streams"):
            self.streams.load_state_dict(state["random_streams"])

    def set_up(self, model: Model, settings: Settings) -> None:
        """Start on a model whose policy and buffer have just been built."""
        settings.check_against(model.policy, model.rollout_buffer, RULES)
        self.settings, self._last_read = settings, _read_settings(model)
        self.hold_std(model.policy)
        set_up(self.extensions, model.policy, settings)
        self.engine_name(model, model.rollout_buffer)

    def follow_settings(self, model: Model) -> Settings:
        """Check any setting that has been assigned since the last call, and bring it to all that depends on it."""
        values, old = _read_settings(model), self.settings
        if not any(map(is_not, values, self._last_read)):
            return old
        pairs = zip(RULES, values, self._last_read, strict=True)
        changed = {name: RULES[name].check(name, value) for name, value, before in pairs if value is not before}
        new = replace(old, **changed)
        new.check_against(model.policy, model.rollout_buffer, changed)
        check_batch_sizes(new.n_steps, model.n_envs, new.batch_size, new.normalize_advantage)
        self.settings, self._last_read = new, values

        # Only a change is passed on, since SB3's users also assign these two to the buffer itself.
        if "gamma" in changed:
            model.rollout_buffer.gamma = new.gamma
            follow_discount(model.env, old.gamma, new.gamma)
        if "gae_lambda" in changed:
            model.rollout_buffer.gae_lambda = new.gae_lambda
        if new.fixed_std is None and old.fixed_std is not None:
            model.policy.log_std.requires_grad_(True)
        if new.seed != old.seed:
            model.set_random_seed(new.seed)
        return new

    def replace_extensions(self, model: Model, extensions: list[Extension]) -> None:
        states = states_of(self.extensions)
        with self.streams.lent(model.device):  # from which a new network draws its weights
            set_up(extensions, model.policy, self.follow_settings(model))
        load_states(extensions, states)
        self.extensions = extensions

    def hold_std(self, policy: ActorCriticPolicy) -> None:
        if self.settings.fixed_std is not None:
            policy.log_std.requires_grad_(False).fill_(math.log(self.settings.fixed_std))

    def engine_name(self, model: Model, buffer: RolloutBuffer) -> str:
        """``"fused"`` or ``"torch"``: the engine that serves the model as it now stands."""
        requested, terms = self.follow_settings(model).engine, self._added_terms()
        return self._engines.choose(requested, model.policy, buffer, self.objective, terms, model.verbose)

    def set_budget(self, total_budget: int | None, num_timesteps: int, reset_num_timesteps: bool) -> None:
        under_way = self.total_budget is not None and num_timesteps < self.total_budget
        if total_budget is None:
            self.total_budget = self.total_budget if under_way and not reset_num_timesteps else None
            return
        if reset_num_timesteps and under_way and num_timesteps and total_budget == self.total_budget:
            warnings.warn(
                "This call restarts the timesteps and schedules: pass reset_num_timesteps=False to continue the run",
                stacklevel=3,
            )
        self.total_budget = check_number("total_budget", total_budget, POSITIVE)

    def progress_remaining(self, num_timesteps: int, total_timesteps: float) -> float:
        total = self.total_budget or total_timesteps
        return max(0.0, 1.0 - num_timesteps / total) if total else 1.0

    def look_ahead(self, num_timesteps: int, n_envs: int, total_timesteps: float) -> None:
        """Tell the objective where the run will stand after one more rollout, at its next update."""
        next_update = num_timesteps + self.settings.n_steps * n_envs * self._n_ranks
        self.objective.progress_remaining = self.progress_remaining(next_update, total_timesteps)

    def join_team(self, model: Model, counters: tuple[int, ...]) -> tuple[int, ...]:
        """Under torchrun, wait for the other ranks and take over rank 0's state. Returns its ``counters``."""
        settings = self.follow_settings(model)
        if not (ranks := join_ranks()):
            self.team = None
            return counters
        self.team = team = self.team if self.team and self.team.ranks is ranks else Team(ranks)
        agreed = {name: getattr(settings, name) for name, rule in RULES.items() if rule.ranks_agree}
        team.check_alike(model, agreed | {"extensions": list(map(name_of, self.extensions))})

        # Ranks that step alone keep their own weights from one call to the next, and each has its own random streams.
        keep_weights = team.started and weight_share(self.extensions) is not None
        own = {"random_streams": None} | ({"extension_states": None} if keep_weights else {})
        state = team.start(model, self.state_dict() | own | {"counters": counters}, keep_weights)
        if ranks.rank:
            self.load_state_dict(state)
        if ranks.rank and not team.seeded_apart:
            self._seed_apart(model, ranks.rank)
            team.seeded_apart = True
        return state["counters"]

    def collect(self, model: Model, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, n_steps: int) -> bool:
        """One rollout, on every rank. False means that a callback asked to stop."""
        rollout = partial(self._collect, model, env, callback, buffer, n_steps)
        return self.team.collect(model, rollout) if self.team else rollout()

    def update(
        self, model: Model, progress_remaining: float, learning_rate: float
    ) -> tuple[UpdateReport, dict[str, float]]:
        """One update from the model's buffer. Returns its report, and what to log under ``train/``."""
        settings, policy, buffer = self.follow_settings(model), model.policy, model.rollout_buffer
        policy.set_training_mode(True)
        targets = Targets(buffer, self.rollout_ends, self.return_scale, settings, self._ranks)
        plan = self._plan(model, targets, progress_remaining, learning_rate)
        logs = self.objective.logs()

        report = run_update(self._engine(model, buffer), policy, targets.samples, plan)

        self.return_scale = targets.scale
        self.objective.after_update(report.kls[plan.loss.terms[0]] if self.objective.needs_kl else None)
        for extension in self.extensions:
            extension.after_update(policy)
            logs = logs | extension.logs()
        logs = self._logs(model, plan, report) | logs
        # Late in a run, a schedule that has decayed to nearly nothing clips every value by design.
        if progress_remaining > 0.5 or model.num_timesteps <= targets.n_samples * self._n_ranks:
            self._warn_of_value_clipping(model.env, logs)
        return report, logs

    def _collect(self, model: Model, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, n_steps: int) -> bool:
        if model.use_masking:
            require_masks(env)
        model.policy.set_training_mode(False)
        buffers.reset(buffer, n_steps, model.rollout_position()[0])
        if self.follow_settings(model).use_sde:
            self._engine(model, buffer).reset_noise(env.num_envs)
        callback.on_rollout_start()

        settings = self.follow_settings(model)
        self.hold_std(model.policy)
        for extension in self.extensions:
            extension.before_rollout(model.policy)
        self.rollout_ends = ends = RolloutEnds(buffer, settings, self.return_scale)
        audience = Audience(callback, model, env, buffer, n_steps)
        noise_period = max(settings.sde_sample_freq, 0) if settings.use_sde else 0
        with self._engine(model, buffer).collecting(buffer, audience.reads_locals) as collector:
            if not run_rollout(model, env, collector, ends, audience, noise_period, self._n_ranks):
                return False
        callback.on_rollout_end()
        return True

    def _plan(self, model: Model, targets: Targets, progress: float, learning_rate: float) -> UpdatePlan:
        settings, extensions = self.settings, self.extensions
        kl_decides = settings.target_kl is not None or any(extension.needs_kl for extension in extensions)
        has_own_rate = settings.critic_learning_rate is not None
        return UpdatePlan(
            settings=settings,
            loss=self._loss(model.policy, progress),
            batch_size=settings.batch_size or targets.n_samples,
            actor_rate=learning_rate,
            critic_rate=settings.at("critic_learning_rate", progress) if has_own_rate else None,
            extensions=extensions,
            exchange=GradientExchange(self._ranks, extensions, kl_decides) if self._ranks else None,
            before_epoch=targets.refresh,
            timestep=model.num_timesteps,
        )

    def _loss(self, policy: ActorCriticPolicy, progress: float) -> Loss:
        settings, objective, extensions = self.settings, self.objective, self.extensions
        objective.progress_remaining, objective.clip_range = progress, settings.at("clip_range", progress)
        clips_values = settings.clip_range_vf is not None
        terms = (
            PolicyTerm(
                objective,
                objective.clip_range,
                reference=next(filter(None, (extension.reference(policy) for extension in extensions)), OLD_POLICY),
                needs_kl=objective.needs_kl or any(extension.needs_kl for extension in extensions),
                reverse_kl=objective.reverse_kl,
            ),
            EntropyTerm(weight=settings.at("ent_coef", progress)),
            ValueTerm(
                VALUE_CLIP_MODES[settings.vf_clip_mode] if clips_values else squared_error,
                settings.at("clip_range_vf", progress) if clips_values else math.inf,
                weight=settings.vf_coef,
            ),
            *self._added_terms(),
        )
        return Loss(terms, settings.normalize_advantage)

    def _logs(self, model: Model, plan: UpdatePlan, report: UpdateReport) -> dict[str, float]:
        """SB3's keys, and ours for the options that are in use."""
        policy_term, entropy_term, value_term, *added_terms = plan.loss.terms
        assert isinstance(value_term, ValueTerm)
        buffer, logs = model.rollout_buffer, report.logs()
        logs["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        logs["clip_range"] = self.objective.clip_range
        if hasattr(model.policy, "log_std"):
            logs["std"] = model.policy.log_std.detach().exp().mean().item()
        if plan.settings.clip_range_vf is None:
            del logs["value_clip_fraction"]
        else:
            logs["clip_range_vf"] = value_term.clip_range
        if not added_terms:
            del logs["auxiliary_loss"]
        if policy_term.needs_kl:
            logs["kl"] = report.kls[policy_term]
        if callable(plan.settings.ent_coef):
            logs["ent_coef"] = entropy_term.weight
        if plan.critic_rate is not None:
            logs["critic_learning_rate"] = plan.critic_rate
        return logs

    def _warn_of_value_clipping(self, env: VecEnv | None, logs: dict[str, float]) -> None:
        share = logs.get("value_clip_fraction", 0.0)
        if share <= _HEAVY_VALUE_CLIPPING or self._warned_of_clipping or self.settings.standardize_returns:
            return
        if not any(normalizer.norm_reward for normalizer in normalizers_in(env)):
            self._warned_of_clipping = True
            warnings.warn(
                f"clip_range_vf={logs['clip_range_vf']:g} clipped {share:.0%} of the value predictions. It is in units "
                "of return: normalise rewards with VecNormalize, raise it, or leave it at None.",
                stacklevel=2,
            )

    @property
    def _ranks(self) -> Ranks | None:
        return self.team.ranks if self.team else None

    @property
    def _n_ranks(self) -> int:
        return self.team.ranks.size if self.team else 1

    def _added_terms(self) -> list[Term]:
        return [term for extension in self.extensions for term in extension.terms()]

    def _engine(self, model: Model, buffer: RolloutBuffer) -> Engine:
        return self._engines.get(self.engine_name(model, buffer), model.policy, self.streams.generator)

    def _seed_apart(self, model: Model, rank: int) -> None:
        """The same script has probably given every rank the same seeds. Rank 0 keeps them."""
        with globals_preserved(model.device):
            with self.streams.lent(model.device):
                base = np.random.randint(2**31)
            model.set_random_seed(derived_seed(derived_seed(base, model.num_timesteps), rank))
        model.set_rollout_position(None, *model.rollout_position()[1:])


def follow_discount(env: VecEnv | None, old: float, new: float) -> None:
    """A normaliser that scaled rewards under the model's discount goes on doing so."""
    for normalizer in normalizers_in(env):
        if normalizer.gamma == old:
            normalizer.gamma = new
