"""The parts of a policy that gradients and steps can cover, as bits."""

ACTOR, CRITIC = 1, 2
BOTH = ACTOR | CRITIC
