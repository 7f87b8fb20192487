"""What the update loop asks of a policy objective."""

from abc import ABC, abstractmethod
from typing import Any

import torch as th

from sb3_ppo_variants.checks import option_names
from sb3_ppo_variants.objectives.formulas import POLICY_FORMULAS, PolicyFormula


class Objective(ABC):
    """A policy objective. Subclass it and write ``loss`` in ordinary torch code.

    The model keeps ``clip_range`` and ``progress_remaining`` at the values of the coming update.
    """

    #: Whether ``loss`` and ``after_update`` get the exact KL(old || new), which has a cost.
    needs_kl: bool = False
    #: Makes that KL(new || old).
    reverse_kl: bool = False
    clip_range: float = 0.2
    progress_remaining: float = 1.0

    @abstractmethod
    def loss(self, ratio: th.Tensor, advantage: th.Tensor, kl: th.Tensor | None) -> th.Tensor:
        """The loss to minimise, one value a sample. Every tensor has shape ``(batch,)``.

        :param ratio: New probability over old probability of the action taken
        :param advantage: Normalised within the minibatch if ``normalize_advantage`` is on
        :param kl: KL(old || new) between the whole action distributions, or None without ``needs_kl``
        """

    def after_update(self, kl: float | None) -> None:  # noqa: B027
        """Called once an update, after its last epoch.

        :param kl: The mean KL over the whole rollout under the final weights, or None without ``needs_kl``
        """

    def logs(self) -> dict[str, float]:
        """Values to record under ``train/``, read before each update."""
        return {}


class FormulaObjective(Objective):
    """An objective that is one of the shared formulas, so that either engine can run it."""

    @abstractmethod
    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        """The formula for the coming update, and its coefficients."""

    def loss(self, ratio: th.Tensor, advantage: th.Tensor, kl: th.Tensor | None) -> th.Tensor:
        formula, coefficients = self.formula()
        return formula(ratio, advantage, kl, *coefficients)[0]

    def state_dict(self) -> dict[str, Any]:
        """The constructor arguments that rebuild this objective as it is now."""
        return {option: getattr(self, option) for option in option_names(type(self))}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.state_dict().items())})"


def is_formula(objective: Objective) -> bool:
    """Whether the loss is exactly one of the shared formulas, with no code of the user's."""
    return (
        isinstance(objective, FormulaObjective)
        and getattr(objective.loss, "__func__", None) is FormulaObjective.loss
        and objective.formula()[0] in POLICY_FORMULAS
    )
