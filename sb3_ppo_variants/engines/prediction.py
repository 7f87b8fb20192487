"""``predict`` through the kernels where they apply, and otherwise through the policy."""

import threading
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from operator import is_not
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from torch import nn

from sb3_ppo_variants.customisation import hook_tables, methods_that_compute
from sb3_ppo_variants.engines.fused.support import stock_policy_classes, why_not_acting

if TYPE_CHECKING:
    from sb3_ppo_variants.engines.fused.predictor import FusedPredictor

# A policy computes in one distribution object of its own, so threads must take turns with it, even through two agents.
_POLICY_LOCKS: WeakKeyDictionary[nn.Module, AbstractContextManager[bool]] = WeakKeyDictionary()


class Predictor:
    """Threads may share it. It holds only a cache, so a copy of it starts empty."""

    def __init__(self) -> None:
        self._known: tuple[Any, _Fingerprint | None, FusedPredictor | None] = (None, None, None)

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
                with _lock_of(policy):
                    _, _, fused = self._known = _recognise(policy)
            # The policy also takes whatever is unusual or wrong, and so raises its own errors.
            if fused and (actions := fused.predict(observation, deterministic, masks)) is not None:
                return actions, state
        given = {} if masks is None else {"action_masks": masks}
        with _lock_of(policy):
            return policy.predict(observation, state, episode_start, deterministic, **given)


def _lock_of(policy: nn.Module) -> AbstractContextManager[bool]:
    return _POLICY_LOCKS.setdefault(policy, threading.RLock())


def _recognise(policy: Any) -> tuple[Any, "_Fingerprint | None", "FusedPredictor | None"]:
    if type(policy) not in stock_policy_classes():
        return policy, None, None
    policy.set_training_mode(False)  # as SB3's predict leaves it
    fingerprint = _Fingerprint(policy)
    if why_not_acting(policy) or not all(parameter.is_contiguous() for parameter in policy.parameters()):
        return policy, fingerprint, None
    from sb3_ppo_variants.engines.fused.predictor import FusedPredictor

    return policy, fingerprint, FusedPredictor(policy)


class _Fingerprint:
    """Tells in a few microseconds that nothing has changed of what ``why_not_acting`` looks at."""

    def __init__(self, policy: Any) -> None:
        modules = list(policy.modules())
        self._tables = [vars(module) for module in modules] + [module._modules for module in modules if module._modules]
        self._copies = [table.copy() for table in self._tables]
        self._hooks = hook_tables(modules)
        self._distribution = vars(policy.action_dist)  # whose values change with each call of the policy
        methods = {
            (type(each), name) for each in (*modules, policy.action_dist) for name in methods_that_compute(type(each))
        }
        self._classes, self._names = zip(*methods, strict=True)
        self._parameter_tables = [module._parameters.values() for module in modules if module._parameters]
        self._tensors = [parameter.data for parameter in policy.parameters()]  # so that their addresses are not reused
        self._print = self._take()

    def matches(self) -> bool:
        try:
            return self._tables == self._copies and self._take() == self._print
        except (RuntimeError, ValueError):  # an attribute has become another array
            return False

    def _take(self) -> tuple[Any, ...]:
        parameters = list(filter(_is_tensor, chain.from_iterable(self._parameter_tables)))
        return (
            list(map(th.Tensor.data_ptr, parameters)),
            all(map(th.Tensor.is_contiguous, parameters)),
            list(map(getattr, self._classes, self._names)),
            any(self._hooks),
            len(self._distribution),
            th.is_autocast_enabled("cpu"),
        )


_is_tensor = partial(is_not, None)
