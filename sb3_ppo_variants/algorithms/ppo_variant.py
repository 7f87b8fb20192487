"""PPO with a choice of objectives, as a drop-in for Stable-Baselines3's."""

import time
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.building import (
    check_action_space,
    check_net_arch,
    check_observation_space,
    check_policy_kind,
    check_torch_can_flatten,
    choose_device,
)
from sb3_ppo_variants.algorithms.persistence import PersistentAlgorithm
from sb3_ppo_variants.checks import Range, check_number
from sb3_ppo_variants.engines.interface import Observations
from sb3_ppo_variants.engines.prediction import Predictor
from sb3_ppo_variants.envs.normalizer import statistics_guarded
from sb3_ppo_variants.envs.observations import check_batch
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.objectives import Objective, make_objective
from sb3_ppo_variants.policies import bounded
from sb3_ppo_variants.policies.recurrence import LstmStates
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.extensions.builtin import ExtensionsArgument, make_extensions
from sb3_ppo_variants.training.ranks import own_device
from sb3_ppo_variants.training.rollout import family_of
from sb3_ppo_variants.training.settings import RULES, Settings, check_batch_sizes
from sb3_ppo_variants.training.trainer import Trainer

SelfPPOVariant = TypeVar("SelfPPOVariant", bound="PPOVariant")


class PPOVariant(PersistentAlgorithm):
    """Proximal Policy Optimization (Schulman et al. 2017, https://arxiv.org/abs/1707.06347).

    Every argument of SB3's ``PPO`` keeps its name, position, default and meaning. A hyperparameter that is assigned to
    the model counts from the next rollout or update. These arguments are new or extended:

    :param ent_coef: The entropy coefficient: a number, or a function of the progress remaining (from 1 to 0)
    :param batch_size: None means the whole rollout
    :param clip_range: The ``clip`` objective's epsilon. Under the others it only defines ``train/clip_fraction``
    :param max_grad_norm: None means no clipping
    :param device: As in SB3, except that ``"auto"`` means the CPU for a stock MLP
    :param objective: ``"clip"``, ``"fixed_kl"``, ``"adaptive_kl"``, ``"unclipped"``, ``"reverse_kl"``, ``"clip_kl"``,
        ``"dual_clip"``, ``"asymmetric_clip"``, ``"spo"``, or an ``Objective`` (copied)
    :param objective_kwargs: Options of the named objective, such as ``kl_coef`` and ``desired_kl``
    :param vf_clip_mode: With ``clip_range_vf`` set: ``"clamp"``, SB3's form, or ``"max"``, the pessimistic one
    :param engine: ``"auto"``, ``"torch"``, or ``"fused"``, which raises with the reason if it cannot serve this model
    :param critic_learning_rate: The critic's own rate, a number or a schedule. ``learning_rate`` is then the actor's
    :param critic_epochs: The critic's own epochs, which ``target_kl`` does not cut short
    :param recompute_advantage: Before each epoch, from the current critic: ``"returns"`` takes its values from the
        fixed returns, and ``"gae"`` runs GAE again
    :param standardize_returns: Whether the critic learns returns that are standardised over each rollout
    :param fixed_std: The standard deviation of continuous actions, which is then not learnt
    :param extensions: Rarer techniques: a name, an ``AuxiliaryLoss`` (copied), a dict from names to their options, or a
        list of those
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = PPO.policy_aliases | bounded.ALIASES
    use_masking = False
    _policy_kind: ClassVar[str] = "plain"

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | Schedule = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        objective: str | Objective = "clip",
        objective_kwargs: dict[str, Any] | None = None,
        vf_clip_mode: str = "clamp",
        engine: str = "auto",
        critic_learning_rate: float | Schedule | None = None,
        critic_epochs: int | None = None,
        recompute_advantage: str | None = None,
        standardize_returns: bool = False,
        fixed_std: float | None = None,
        extensions: ExtensionsArgument = None,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name in RULES}
        self.trainer = Trainer(make_objective(objective, objective_kwargs), make_extensions(extensions))
        super().__init__(
            policy,
            env,
            learning_rate,
            n_steps,
            gamma,
            gae_lambda,
            ent_coef,  # type: ignore[arg-type]
            vf_coef,
            max_grad_norm,  # type: ignore[arg-type]
            use_sde,
            sde_sample_freq,
            rollout_buffer_class,
            rollout_buffer_kwargs,
            stats_window_size,
            tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=choose_device(device, policy, policy_kwargs, engine),
            _init_setup_model=False,
        )
        vars(self).update(settings)
        self._predictor = Predictor()
        self._requested_device = device
        self._preprocessing = None
        if _init_setup_model:
            # Not in load: whatever was once trained must go on opening.
            check_observation_space(self.observation_space, self.policy_class, self.policy_kwargs)
            check_net_arch(self.policy_kwargs.get("net_arch"), self.policy_class)
            self._setup_model()
            if self.active_engine == "torch":
                check_torch_can_flatten(self.policy)

    @property
    def learning_rate(self) -> float | Schedule:
        """Assigning it also replaces ``lr_schedule``, from which SB3 takes the rate."""
        return vars(self)["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, rate: float | Schedule) -> None:
        self.lr_schedule = FloatSchedule(RULES["learning_rate"].check("learning_rate", rate))
        vars(self)["learning_rate"] = rate

    @property
    def action_space(self) -> spaces.Space:
        """Assigning other bounds also changes the policy's, by which actions are clipped in training and after it."""
        return vars(self)["action_space"]

    @action_space.setter
    def action_space(self, space: spaces.Space) -> None:
        vars(self)["action_space"] = space
        if hasattr(self, "policy") and isinstance(space, spaces.Box) and space.shape == self.policy.action_space.shape:
            getattr(self.policy, "_orig_mod", self.policy).action_space = space  # inside any torch.compile

    @property
    def objective(self) -> Objective:
        """The policy objective. Under the KL ones, its ``kl_coef`` is the value that the next update will use."""
        return self.trainer.objective

    @objective.setter
    def objective(self, objective: str | Objective) -> None:
        self.trainer.objective = make_objective(objective)
        self._look_ahead()

    @property
    def extensions(self) -> list[Extension]:
        """Assign what the constructor takes. Those of the same name keep their state."""
        return self.trainer.extensions

    @extensions.setter
    def extensions(self, extensions: ExtensionsArgument) -> None:
        self.trainer.replace_extensions(self, make_extensions(extensions))

    @property
    def active_engine(self) -> str:
        """``"fused"`` or ``"torch"``: the engine that serves the model as it now stands."""
        return self.trainer.engine_name(self, self.rollout_buffer)

    def learn(
        self: SelfPPOVariant,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_budget: int | None = None,
    ) -> SelfPPOVariant:
        """Train, as SB3's ``learn`` does. Under torchrun, all ranks train one policy, and steps are counted over all.

        :param total_budget: The length of the whole run, when it is split over several calls with
            ``reset_num_timesteps=False``. Schedules then follow the run, not the call. It is remembered, also in a
            saved model, until it is spent or the timesteps are reset
        """
        if self.env is None:
            raise ValueError("This model has no environment to learn from: pass env to load(), or call set_env()")
        check_number("total_timesteps", total_timesteps, Range(0, infinite=True))
        self.trainer.set_budget(total_budget, self.num_timesteps, reset_num_timesteps)
        total_timesteps, self._n_updates = self.trainer.join_team(self, (total_timesteps, self._n_updates))
        if self.trainer.team and self.trainer.team.ranks.rank:
            self.verbose, self.tensorboard_log, progress_bar = 0, None, False
            _silence(callback)
        try:
            with self.trainer.streams.lent(self.device):
                return super().learn(
                    total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
                )
        except NonFiniteError:
            self._last_obs = None  # makes the next call reset the env
            raise

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the rollout buffer. False means that a callback asked to stop."""
        started = time.perf_counter()
        self._look_ahead()
        with statistics_guarded(env):
            completed = self.trainer.collect(self, env, callback, rollout_buffer, n_rollout_steps)
        self.logger.record("time/collect_seconds", time.perf_counter() - started)
        return completed

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        started = time.perf_counter()
        progress = self._current_progress_remaining
        learning_rate = RULES["learning_rate"].value_at("learning_rate", self.lr_schedule, progress)
        self._update_learning_rate(self.policy.optimizer)
        report, logs = self.trainer.update(self, progress, learning_rate)
        self._n_updates += len(report.actor_epochs)
        self._look_ahead()

        if report.stopped_at_kl is not None and self.verbose >= 1:
            epoch = len(report.actor_epochs) - 1
            print(f"Early stopping at step {epoch} due to reaching max kl: {report.stopped_at_kl:.2f}")
        for key, value in logs.items():
            self.logger.record(f"train/{key}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("time/update_seconds", time.perf_counter() - started)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's ``predict``."""
        return self._predictor.predict(self.policy, self.engine, observation, state, episode_start, deterministic)

    def set_random_seed(self, seed: int | None = None) -> None:
        with self.trainer.streams.seeding(seed, self.device):
            super().set_random_seed(seed)
        if seed is not None and self.trainer.team:
            self.trainer.team.seeded_apart = False

    # The next three are all that the rollout loop needs of SB3's private attributes.

    def rollout_position(self) -> tuple[Any, Any, LstmStates]:
        return self._last_obs, self._last_episode_starts, self._last_lstm_states

    def set_rollout_position(
        self, observations: Observations | None, episode_starts: np.ndarray, lstm_states: LstmStates
    ) -> None:
        self._last_obs, self._last_episode_starts, self._last_lstm_states = observations, episode_starts, lstm_states

    def record_episode_infos(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        self._update_info_buffer(infos, dones)

    def _setup_model(self) -> None:
        settings = Settings(**{name: rule.check(name, getattr(self, name)) for name, rule in RULES.items()})
        vars(self).update(vars(settings))
        # SB3 keeps these two as schedules.
        self.clip_range = FloatSchedule(settings.clip_range)
        self.clip_range_vf = None if settings.clip_range_vf is None else FloatSchedule(settings.clip_range_vf)
        settings.warn_of_unused_mode()
        if self.env is not None:
            check_action_space(self.action_space)
            check_batch_sizes(settings.n_steps, self.n_envs, settings.batch_size, settings.normalize_advantage)
            settings.warn_of_truncated_batch(self.n_envs)
        if settings.fixed_std is not None and "log_std_init" in self.policy_kwargs:
            raise ValueError("fixed_std cannot combine with policy_kwargs' log_std_init")
        check_policy_kind(self.policy_class, self._policy_kind)
        space, requested = self.observation_space, self._requested_device
        self.device = own_device(
            get_device(choose_device(requested, self.policy_class, self.policy_kwargs, self.engine, space))
        )
        with self.trainer.streams.seeding(self.seed, self.device):
            self._build_policy_and_buffer()
            self.trainer.set_up(self, settings)

    def _build_policy_and_buffer(self) -> None:
        super()._setup_model()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        assert self.env is not None
        with statistics_guarded(self.env):
            prepared = super()._setup_learn(*args, **kwargs)
            check_batch("observation", self._last_obs, self.num_timesteps)
        return prepared

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = self.trainer.progress_remaining(num_timesteps, total_timesteps)

    def _look_ahead(self) -> None:
        self.trainer.look_ahead(self.num_timesteps, self.n_envs, self._total_timesteps)


def _silence(callback: MaybeCallback) -> None:
    """On ranks other than 0, SB3's own callbacks neither print nor write."""
    for each in family_of(callback):
        if isinstance(each, EvalCallback):
            each.log_path, each.verbose = None, 0
        elif isinstance(each, CheckpointCallback):
            each.save_vecnormalize, each.verbose = False, 0
