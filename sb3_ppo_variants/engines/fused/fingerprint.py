"""Tells in a few microseconds that nothing has changed of what ``support.why_not_acting`` looks at."""

from functools import partial
from itertools import chain
from operator import is_not
from typing import Any

import torch as th

from sb3_ppo_variants.engines.stock import hook_tables, methods_that_compute


class Fingerprint:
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
