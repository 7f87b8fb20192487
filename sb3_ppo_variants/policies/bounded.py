"""SB3's policies with a Gaussian's mean held to (-1, 1) by tanh. Their state dicts are SB3's."""

from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy

from sb3_ppo_variants.envs.actions import ActionLayout


class BoundedMean:
    """Unlike ``squash_output``, this leaves the noise outside the tanh, so samples are still clipped for the env."""

    def _build(self: Any, lr_schedule: Any) -> None:
        if not ActionLayout(self.action_space).is_continuous:
            raise ValueError(f"{type(self).__name__} needs Box actions, got {self.action_space}")
        super()._build(lr_schedule)  # type: ignore[misc]

    def _get_action_dist_from_latent(self: Any, latent_pi: th.Tensor) -> Distribution:
        sde_features = (latent_pi,) if self.use_sde else ()
        return self.action_dist.proba_distribution(self.action_net(latent_pi).tanh(), self.log_std, *sde_features)


class MlpTanhPolicy(BoundedMean, ActorCriticPolicy):
    pass


class CnnTanhPolicy(BoundedMean, ActorCriticCnnPolicy):
    pass


class MultiInputTanhPolicy(BoundedMean, MultiInputActorCriticPolicy):
    pass


ALIASES: dict[str, Any] = {cls.__name__: cls for cls in (MlpTanhPolicy, CnnTanhPolicy, MultiInputTanhPolicy)}
