"""Tells whether a rollout's callbacks can see or change what the loop is doing."""

from stable_baselines3.common import callbacks as sb3

from sb3_ppo_variants.engines.stock import customisation

# These neither read a step's locals nor edit the weights.
_INDIFFERENT = (
    sb3.CallbackList,
    sb3.CheckpointCallback,
    sb3.ConvertCallback,
    sb3.EvalCallback,
    sb3.EveryNTimesteps,
    sb3.LogEveryNTimesteps,
    sb3.ProgressBarCallback,
    sb3.StopTrainingOnNoModelImprovement,
    sb3.StopTrainingOnRewardThreshold,
)


def is_watching(callback: object) -> bool:
    """True unless the callback and all its children are known not to look, or declare ``reads_locals = False``."""
    # Only a class's own word counts, since a subclass may well look.
    if callback is None or vars(type(callback)).get("reads_locals") is False:
        return False
    if customisation(callback, _INDIFFERENT):
        return True
    if isinstance(callback, sb3.LogEveryNTimesteps):
        return False
    return any(map(is_watching, _children(callback)))


def family_of(callback: object) -> list[object]:
    """The callback, or list of them, and all that they hold."""
    children = callback if isinstance(callback, list) else _children(callback)
    return [callback, *(member for child in children for member in family_of(child))]


def _children(callback: object) -> list[object]:
    """A plain function, held by ConvertCallback, counts as a child, and so as watching."""
    held = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return [child for child in [*held, *getattr(callback, "callbacks", ())] if child is not None]
