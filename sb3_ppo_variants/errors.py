"""The exceptions and warnings that callers may want to catch by type."""


class NonFiniteError(ValueError):
    """Training met a NaN or an infinity. The weights and the optimizer keep their last good values.

    :param quantity: ``"observation"``, ``"reward"``, ``"policy output"``, ``"loss"``, ``"gradient"`` or ``"KL"``
    :param timestep: The model's ``num_timesteps`` when it was found
    :param detail: Where it was, and what to look at
    """

    def __init__(self, quantity: str, timestep: int, detail: str) -> None:
        super().__init__(quantity, timestep, detail)
        self.quantity = quantity
        self.timestep = timestep
        self.detail = detail

    def __str__(self) -> str:
        return (
            f"NaN or infinite {self.quantity} at timestep {self.timestep}: {self.detail}. "
            "The weights and the optimizer keep their last good values, and the model can be saved."
        )


class ConfigError(ValueError):
    """A config, a suite or a run folder cannot be used as given. The message says where, and what to change."""


class CutEpisodesWarning(Warning):
    """Evaluation episodes reached ``eval_max_steps``, so a score covers only their first steps."""


class RunInterrupted(Exception):
    """A run was asked to stop. Its checkpoint is saved, and the same call finishes it."""


class RankError(RuntimeError):
    """Another process of a distributed job failed, died, or did not answer in time."""


def missing_extra(extra: str, what: str, requirements: str) -> ConfigError:
    return ConfigError(
        f'{what} needs the {extra} extra. In a clone of sb3-ppo-variants run: pip install ".[{extra}]" '
        f"(or, anywhere: pip install {requirements})"
    )
