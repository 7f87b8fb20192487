"""What ranks tell each other during an update."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from sb3_ppo_variants.engines.interface import Learner, MinibatchStats
from sb3_ppo_variants.engines.parts import ACTOR
from sb3_ppo_variants.training.extensions.auxiliary import AuxiliaryLoss
from sb3_ppo_variants.training.extensions.base import Extension, trainable
from sb3_ppo_variants.training.extensions.local_updates import LocalUpdates
from sb3_ppo_variants.training.ranks import Ranks


class Exchange:
    """:param watches_kl: Whether a minibatch's KL decides anything, which ranks that step alone must still agree on"""

    def __init__(self, ranks: Ranks, extensions: Sequence[Extension], watches_kl: bool) -> None:
        self._ranks = ranks
        self._auxiliary = [each for each in extensions if isinstance(each, AuxiliaryLoss)]
        self._local = next((each for each in extensions if isinstance(each, LocalUpdates)), None)
        self._in_step = self._local is None or watches_kl

    def agree(self, learner: Learner, parts: int) -> MinibatchStats:
        """The minibatch's statistics over all ranks. A NaN on one reaches all, along with the gradients."""
        own = learner.read_stats(parts)
        if not self._in_step:
            return own
        if self._local:
            stats = MinibatchStats._make(self._ranks.average(numbers=own))
            return stats._replace(gradient_norm=own.gradient_norm) if math.isfinite(stats.gradient_norm) else stats
        auxiliary = [gradient for each in self._auxiliary for gradient in each.gradients()] if parts & ACTOR else []
        stats = MinibatchStats._make(self._ranks.average(learner.gradients(parts) + auxiliary, own))
        return stats._replace(gradient_norm=learner.read_stats(parts).gradient_norm)

    def around_epochs(self, run: Callable[[], None], policy: Any) -> None:
        if self._in_step:
            run()
        else:
            self._ranks.each(run)
        # Such as batch norm's statistics, which no gradient keeps together.
        tensors = [buffer for buffer in policy.buffers() if buffer.is_floating_point()]
        if self._local:
            tensors += [*trainable(policy), *(p for each in self._auxiliary for p in each.parameters())]
        if tensors:
            self._ranks.average(tensors, share=self._local.tau if self._local else 1.0)
