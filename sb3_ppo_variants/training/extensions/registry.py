"""Old names, until their users read ``builtin``."""

from sb3_ppo_variants.training.extensions.builtin import EXTENSIONS, items_of, make_named

__all__ = ["EXTENSIONS", "items_of", "make_named"]
