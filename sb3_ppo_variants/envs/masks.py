"""Old names, until their users read ``envs.actions``."""

from gymnasium import spaces

from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.envs.actions import MaskChecker as MaskChecker
from sb3_ppo_variants.envs.actions import require_masks as require_masks
from sb3_ppo_variants.envs.actions import takes_masks as takes_masks


def group_sizes(space: spaces.Space) -> list[int]:
    return ActionLayout(space).mask_sizes
