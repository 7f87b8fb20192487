"""``PPOVariant`` with action masks, with an LSTM, and with both, on sb3-contrib's policies and buffers."""

from typing import Any, ClassVar, TypeVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.masking import MaskedPredictor
from sb3_ppo_variants.algorithms.ppo_variant import PPOVariant
from sb3_ppo_variants.errors import missing_extra
from sb3_ppo_variants.objectives import Objective

try:
    from sb3_contrib import MaskablePPO, RecurrentPPO
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        str(missing_extra("contrib", "Masking or recurrence", "sb3-contrib")), name="sb3_contrib"
    ) from error

from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RNNStates

from sb3_ppo_variants.algorithms.building import build_policy
from sb3_ppo_variants.policies import maskable_recurrent
from sb3_ppo_variants.policies.buffers import MaskableRecurrentDictRolloutBuffer, MaskableRecurrentRolloutBuffer
from sb3_ppo_variants.policies.recurrence import state_shape, zero_states
from sb3_ppo_variants.training.extensions.builtin import ExtensionsArgument

SelfMasked = TypeVar("SelfMasked", bound="_Masked")


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("self", "__class__")}


class _ContribForm(PPOVariant):
    """sb3-contrib's policies and buffers take other arguments than SB3's."""

    _buffer_classes: ClassVar[tuple[type, type]]  # for array and for Dict observations

    def _build_policy_and_buffer(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = build_policy(vars(self), self.lr_schedule).to(self.device)
        buffer_class = (
            self.rollout_buffer_class or self._buffer_classes[isinstance(self.observation_space, spaces.Dict)]
        )
        self.rollout_buffer = buffer_class(
            self.n_steps,
            self.observation_space,
            self.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **self._buffer_options(),
        )

    def _buffer_options(self) -> dict[str, Any]:
        return self.rollout_buffer_kwargs


class _Masked(MaskedPredictor, _ContribForm):
    use_masking = True

    def learn(  # type: ignore[override]
        self: SelfMasked,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MaskablePPO",
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
        *,
        total_budget: int | None = None,
    ) -> SelfMasked:
        """:param use_masking: False trains without masks, and then lets ``predict`` go without them too"""
        self.use_masking = use_masking
        return super().learn(
            total_timesteps,
            callback,
            log_interval,
            tb_log_name,
            reset_num_timesteps,
            progress_bar,
            total_budget=total_budget,
        )

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        self.use_masking = self.use_masking and use_masking
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)

    def _build_policy_and_buffer(self) -> None:
        if isinstance(self.action_space, spaces.Box):
            raise ValueError(f"Masks need Discrete, MultiDiscrete or MultiBinary actions, got {self.action_space}")
        super()._build_policy_and_buffer()


class MaskablePPOVariant(_Masked):
    """A drop-in for sb3-contrib's ``MaskablePPO``, with ``PPOVariant``'s keyword-only arguments.

    The env gives masks from an ``action_masks()`` method. KL and entropy are over the legal actions.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(MaskablePPO.policy_aliases)
    _policy_kind = "maskable"
    _buffer_classes = (MaskableRolloutBuffer, MaskableDictRolloutBuffer)

    def __init__(
        self,
        policy: str | type[BasePolicy],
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
        super().__init__(**_given(locals()))


class RecurrentPPOVariant(_ContribForm):
    """A drop-in for sb3-contrib's ``RecurrentPPO``, with ``PPOVariant``'s keyword-only arguments."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(RecurrentPPO.policy_aliases)
    _policy_kind = "recurrent"
    _buffer_classes: ClassVar[tuple[type, type]] = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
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
        super().__init__(**_given(locals()))

    def learn(
        self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "RecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_budget: int | None = None,
    ) -> Any:
        return super().learn(**_given(locals()))

    def _buffer_options(self) -> dict[str, Any]:
        return {"hidden_state_shape": (self.n_steps, *state_shape(self.policy, self.n_envs))}

    def _build_policy_and_buffer(self) -> None:
        super()._build_policy_and_buffer()
        # A loaded model that goes on without a reset is in the middle of its episodes.
        saved = self._saved_lstm_states
        if saved is not None and saved.shape[2:] == state_shape(self.policy, self.n_envs):
            self._last_lstm_states = RNNStates(*map(tuple, th.tensor(saved, device=self.device)))
        else:
            self._last_lstm_states = zero_states(self.policy, self.n_envs)


class MaskableRecurrentPPOVariant(_Masked, RecurrentPPOVariant):  # type: ignore[misc]
    """An LSTM policy with action masks. It takes ``RecurrentPPOVariant``'s arguments."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLstmPolicy": maskable_recurrent.MaskableRecurrentPolicy,
        "CnnLstmPolicy": maskable_recurrent.MaskableRecurrentCnnPolicy,
        "MultiInputLstmPolicy": maskable_recurrent.MaskableRecurrentMultiInputPolicy,
    }
    _policy_kind = "maskable recurrent"
    _buffer_classes = (MaskableRecurrentRolloutBuffer, MaskableRecurrentDictRolloutBuffer)
