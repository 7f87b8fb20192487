"""The option of exchanging weights between ranks, in place of gradients."""

from sb3_ppo_variants.checks import check_number
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.extensions.trust_region import TAU


class LocalUpdates(Extension):
    """Ranks step alone, and blend towards their average weights after each update. One process is not affected.

    :param tau: The share of the average. 1 leaves all ranks with the same weights
    """

    def __init__(self, tau: float = 1.0) -> None:
        self.tau = check_number("tau", tau, TAU)
