"""A study's pictures."""

import warnings
from typing import Any

import matplotlib as mpl
import numpy as np
import optuna
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from sb3_ppo_variants.reports.plots import STYLE, as_png, panels, plain_log_scale
from sb3_ppo_variants.studies.records import is_base, ranked, sign_of

NAMES = ("history.png", "slices.png", "importance.png")


def draw_plots(trials: list[FrozenTrial]) -> dict[str, bytes]:
    """Those of ``NAMES`` that there are enough trials for."""
    complete = sorted(ranked(trials), key=lambda trial: trial.number)
    searched = [trial for trial in complete if trial.params]
    figures = {}
    with mpl.rc_context(STYLE):
        if complete:
            figures["history.png"] = panels(["History"], lambda axes, _: _history(axes, trials, complete), 3.8)
        if names := list(dict.fromkeys(name for trial in searched for name in trial.params)):
            figures["slices.png"] = panels(names, lambda axes, name: _slice(axes, name, searched), 2.8)
        if len(searched) > 1:
            height = 1.2 + 0.3 * len(names)
            figures["importance.png"] = panels(["Importance"], lambda axes, _: _importance(axes, searched), height)
        return {name: as_png(figure) for name, figure in figures.items()}


def _history(axes: Axes, trials: list[FrozenTrial], complete: list[FrozenTrial]) -> None:
    pruned = [trial for trial in trials if trial.state == TrialState.PRUNED and trial.value is not None]
    axes.plot(
        [t.number for t in pruned], [t.values[0] for t in pruned], "x", color="0.6", label="Pruned, at its last score"
    )
    numbers, scores = [trial.number for trial in complete], [trial.values[0] for trial in complete]
    axes.plot(numbers, scores, "o", markersize=4, label="Complete")
    better = np.maximum if sign_of(complete[0]) > 0 else np.minimum
    axes.step(numbers, better.accumulate(scores), where="post", label="Best so far")
    for trial in filter(is_base, complete):
        axes.axhline(trial.values[0], color="C2", linestyle="--", label="Base config")
    axes.set(xlabel="Trial", ylabel="Score")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _slice(axes: Axes, name: str, trials: list[FrozenTrial]) -> None:
    own = [trial for trial in trials if name in trial.params]
    distribution: Any = own[0].distributions[name]
    positions = [trial.distributions[name].to_internal_repr(trial.params[name]) for trial in own]
    # Later trials are darker.
    axes.scatter(positions, [t.values[0] for t in own], c=[t.number for t in own], cmap="viridis_r", s=16)
    if choices := getattr(distribution, "choices", None):
        axes.set_xticks(range(len(choices)), list(map(str, choices)))
        axes.set_xlim(-0.5, len(choices) - 0.5)
    elif distribution.log:
        plain_log_scale(axes, "x")
    axes.set_ylabel("Score")


def _importance(axes: Axes, trials: list[FrozenTrial]) -> None:
    study = optuna.create_study(direction="maximize" if sign_of(trials[0]) > 0 else "minimize")
    study.add_trials(trials)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of how few trials there may be
        importances = optuna.importance.get_param_importances(study)
    axes.barh(list(importances)[::-1], list(importances.values())[::-1])
    axes.set_xlabel("Share of what sets the best trials apart")
