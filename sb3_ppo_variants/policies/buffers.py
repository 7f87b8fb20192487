"""sb3-contrib's recurrent rollout buffers, with action masks."""

from collections import namedtuple
from collections.abc import Iterator
from typing import Any

import numpy as np
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples

from sb3_ppo_variants.envs.actions import ActionLayout

Samples = namedtuple("Samples", [*RecurrentRolloutBufferSamples._fields, "action_masks"])  # type: ignore[misc]


class _WithMasks:
    def reset(self: Any) -> None:
        width = sum(ActionLayout(self.action_space).mask_sizes)
        self.action_masks = np.ones((self.buffer_size, self.n_envs, width), np.float32)
        super().reset()  # type: ignore[misc]

    def add(self: Any, *args: Any, action_masks: np.ndarray | None = None, **kwargs: Any) -> None:
        if action_masks is not None:
            self.action_masks[self.pos] = action_masks
        super().add(*args, **kwargs)  # type: ignore[misc]

    def get(self: Any, batch_size: int | None = None) -> Iterator[Any]:
        if not self.generator_ready:
            self.action_masks = self.swap_and_flatten(self.action_masks)
        yield from super().get(batch_size)  # type: ignore[misc]

    def _get_samples(self: Any, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        samples = super()._get_samples(batch_inds, *args, **kwargs)  # type: ignore[misc]
        # Every action is legal in a padded step, so that its distribution is a proper one.
        return Samples._make([*samples, self.pad(self.action_masks[batch_inds], padding_value=1.0).flatten(0, 1)])


class MaskableRecurrentRolloutBuffer(_WithMasks, RecurrentRolloutBuffer):  # type: ignore[misc]
    pass


class MaskableRecurrentDictRolloutBuffer(_WithMasks, RecurrentDictRolloutBuffer):  # type: ignore[misc]
    pass
