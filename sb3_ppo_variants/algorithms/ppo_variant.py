"""PPO with a choice of objectives, as a drop-in for Stable-Baselines3's."""

import math
import time
import warnings
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.arguments import check_combinations, check_hyperparameters, check_policy_kind
from sb3_ppo_variants.algorithms.devices import choose_device
from sb3_ppo_variants.algorithms.persistence import PersistentAlgorithm
from sb3_ppo_variants.algorithms.teamwork import Team
from sb3_ppo_variants.algorithms.updates import update
from sb3_ppo_variants.checks import POSITIVE, Range, check_number
from sb3_ppo_variants.engines.interface import Engine
from sb3_ppo_variants.engines.prediction import Predictor
from sb3_ppo_variants.engines.selection import EngineSelector
from sb3_ppo_variants.envs.normalizer import statistics_guarded
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.objectives import Objective, make_objective
from sb3_ppo_variants.policies import bounded
from sb3_ppo_variants.training.extensions.auxiliary import AuxiliaryLoss
from sb3_ppo_variants.training.extensions.registry import ExtensionsArgument, make_extensions, set_up
from sb3_ppo_variants.training.finite import check_batch
from sb3_ppo_variants.training.randomness import RandomStreams
from sb3_ppo_variants.training.ranks import join_ranks, own_device
from sb3_ppo_variants.training.returns import UNSCALED, RolloutEnds
from sb3_ppo_variants.training.rollout import collect_rollout

SelfPPOVariant = TypeVar("SelfPPOVariant", bound="PPOVariant")


class PPOVariant(PersistentAlgorithm):
    """Proximal Policy Optimization (Schulman et al. 2017, https://arxiv.org/abs/1707.06347).

    Every argument of SB3's ``PPO`` keeps its name, position, default and meaning. These are new or extended:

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
        self._objective = make_objective(objective, objective_kwargs)
        self.extensions = make_extensions(extensions)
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
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.clip_range: Any = clip_range
        self.clip_range_vf: Any = clip_range_vf
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.vf_clip_mode = vf_clip_mode
        self.engine = engine
        self.critic_learning_rate = critic_learning_rate
        self.critic_epochs = critic_epochs
        self.recompute_advantage = recompute_advantage
        self.standardize_returns = standardize_returns
        self.fixed_std = fixed_std
        self._return_scale = UNSCALED
        self._rollout_ends: RolloutEnds | None = None
        self._team = None
        self._predictor = Predictor()
        self._requested_device = device
        self._total_budget: float | None = None
        self._engines = EngineSelector()
        self._streams = RandomStreams()
        self._preprocessing = None
        self._warned_of_clipping = False
        if _init_setup_model:
            self._setup_model()

    @property
    def objective(self) -> Objective:
        """The policy objective. Under the KL ones, its ``kl_coef`` is the value that the next update will use."""
        return self._objective

    @objective.setter
    def objective(self, objective: str | Objective) -> None:
        self._objective = make_objective(objective)
        self._align_objective()

    @property
    def active_engine(self) -> str:
        """``"fused"`` or ``"torch"``: the engine that serves the model as it now stands."""
        return self._choose_engine(self.rollout_buffer)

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
        self._set_budget(total_budget, reset_num_timesteps)
        if ranks := join_ranks():
            self._team = self._team if self._team and self._team.ranks is ranks else Team(ranks)
            total_timesteps = self._team.start(self, total_timesteps, callback)  # type: ignore[assignment]
            progress_bar = progress_bar and not ranks.rank
        else:
            self._team = None
        try:
            with self._streams.lent(self.device):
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
        self._align_objective()
        with statistics_guarded(env):
            collect = partial(collect_rollout, self, env, callback, rollout_buffer, n_rollout_steps)
            completed = self._team.collect(self, collect) if self._team else collect()
        self.logger.record("time/collect_seconds", time.perf_counter() - started)
        return completed

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        started = time.perf_counter()
        self.policy.set_training_mode(True)
        update(self)
        self._align_objective()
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
        super().set_random_seed(seed)
        if seed is not None:
            self._streams.capture(self.device)
            if self._team:
                self._team.seeded = False

    def _setup_model(self) -> None:
        check_hyperparameters(self)
        space, requested = self.observation_space, self._requested_device
        self.device = own_device(
            get_device(choose_device(requested, self.policy_class, self.policy_kwargs, self.engine, space))
        )
        check_policy_kind(self.policy_class, self._policy_kind)
        self._build_policy_and_buffer()
        check_combinations(self)
        self._hold_std()
        set_up(self.extensions, self)
        if self.seed is not None:
            self._streams.capture(self.device)  # past the draws that initialised the weights
        self.clip_range = FloatSchedule(self.clip_range)
        if self.clip_range_vf is not None:
            self.clip_range_vf = FloatSchedule(self.clip_range_vf)
        self._choose_engine(self.rollout_buffer)

    def _build_policy_and_buffer(self) -> None:
        super()._setup_model()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        assert self.env is not None
        with statistics_guarded(self.env):
            prepared = super()._setup_learn(*args, **kwargs)
            check_batch("observation", self._last_obs, self.num_timesteps)
        return prepared

    @property
    def _n_ranks(self) -> int:
        return self._team.ranks.size if self._team else 1

    def _before_acting(self) -> None:
        self._hold_std()
        for extension in self.extensions:
            extension.before_rollout(self.policy)

    def _hold_std(self) -> None:
        if self.fixed_std is not None:
            self.policy.log_std.requires_grad_(False).fill_(math.log(self.fixed_std))

    def _choose_engine(self, buffer: RolloutBuffer) -> str:
        has_auxiliary = any(isinstance(extension, AuxiliaryLoss) for extension in self.extensions)
        return self._engines.choose(self.engine, self.policy, buffer, self._objective, has_auxiliary, self.verbose)

    def _current_engine(self, buffer: RolloutBuffer) -> Engine:
        return self._engines.get(self._choose_engine(buffer), self.policy)

    def _set_budget(self, total_budget: int | None, reset_num_timesteps: bool) -> None:
        under_way = self._total_budget is not None and self.num_timesteps < self._total_budget
        if total_budget is None:
            self._total_budget = self._total_budget if under_way and not reset_num_timesteps else None
            return
        if reset_num_timesteps and under_way and self.num_timesteps and total_budget == self._total_budget:
            warnings.warn(
                "This call restarts the timesteps and schedules: pass reset_num_timesteps=False to continue the run",
                stacklevel=3,
            )
        self._total_budget = check_number("total_budget", total_budget, POSITIVE)

    def _progress_remaining_at(self, num_timesteps: int, total_timesteps: float) -> float:
        total = self._total_budget or total_timesteps
        return max(0.0, 1.0 - num_timesteps / total) if total else 1.0

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = self._progress_remaining_at(num_timesteps, total_timesteps)

    def _align_objective(self) -> None:
        """Tell the objective where the run will stand after one more rollout, at its next update."""
        next_update = self.num_timesteps + self.n_steps * self.n_envs * self._n_ranks
        self._objective.progress_remaining = self._progress_remaining_at(next_update, self._total_timesteps)
