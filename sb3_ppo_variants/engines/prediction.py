"""``predict`` through the kernels where they apply, and otherwise through the policy."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_ppo_variants.engines.fused.fingerprint import Fingerprint
from sb3_ppo_variants.engines.fused.structure import stock_policy_classes
from sb3_ppo_variants.engines.fused.support import why_not_acting

if TYPE_CHECKING:
    from sb3_ppo_variants.engines.fused.predictor import FusedPredictor


class Predictor:
    """It holds only a cache, so a copy of it starts empty."""

    def __init__(self) -> None:
        self._known: tuple[Any, Fingerprint | None, FusedPredictor | None] = (None, None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def predict(
        self,
        policy: Any,
        engine: str,
        observation: Any,
        state: Any,
        episode_start: Any,
        deterministic: bool,
        masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """:param masks: Checked already, with a row an observation"""
        if engine != "torch":
            known, fingerprint, fused = self._known
            if known is not policy or (fingerprint and not fingerprint.matches()):
                _, _, fused = self._known = _recognise(policy)
            # The policy also takes whatever is unusual or wrong, and so raises its own errors.
            if fused and (actions := fused.predict(observation, deterministic, masks)) is not None:
                return actions, state
        given = {} if masks is None else {"action_masks": masks}
        return policy.predict(observation, state, episode_start, deterministic, **given)


def _recognise(policy: Any) -> tuple[Any, Fingerprint | None, "FusedPredictor | None"]:
    if type(policy) not in stock_policy_classes():
        return policy, None, None
    policy.set_training_mode(False)  # as SB3's predict leaves it
    fingerprint = Fingerprint(policy)
    if why_not_acting(policy) or not all(parameter.is_contiguous() for parameter in policy.parameters()):
        return policy, fingerprint, None
    from sb3_ppo_variants.engines.fused.predictor import FusedPredictor

    return policy, fingerprint, FusedPredictor(policy)
