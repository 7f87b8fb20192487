"""The report's pictures."""

import io
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from sb3_ppo_variants.reports.comparison import Comparison
from sb3_ppo_variants.reports.statistics import Estimate

#: Names from configs stay text: a dollar sign does not start a formula.
STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "savefig.dpi": 110,
}
_COLUMNS = 4
_CURVES = {
    "learning_curves": ("reward", "Training return, last 100 episodes", False),
    "kl": ("kl", "KL(old || new)", True),
    "approx_kl": ("approx_kl", "Approximate KL", True),
    "kl_coef": ("kl_coef", "KL coefficient", True),
}
CAPTIONS = {f"{file}.png": label for file, (_, label, _) in _CURVES.items()}
CAPTIONS |= {"final_scores.png": "Final scores", "aggregates.png": "Across tasks"}


def draw_all(comparison: Comparison) -> dict[str, bytes]:
    """The pictures that there is something to show in, by their names in ``CAPTIONS``."""
    figures = {}
    with mpl.rc_context(STYLE):
        for file, (name, label, logarithmic) in _CURVES.items():
            if any(name in run.curves for run in comparison.runs):
                figures[f"{file}.png"] = _curves(comparison, name, label, logarithmic)
        if comparison.means:
            figures["final_scores.png"] = _final_scores(comparison)
        if comparison.interquartile_means:
            figures["aggregates.png"] = _aggregates(comparison)
        return {name: as_png(figure) for name, figure in figures.items()}


def as_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def panels(titles: Sequence[str], draw: Callable[[Axes, str], None], height: float = 3.2, below: float = 0) -> Figure:
    """One panel a title, in rows."""
    columns = min(len(titles), _COLUMNS)
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(max(6.0, 4.2 * columns), height * rows + below), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(_short(title))
        draw(axes, title)
    return figure


def plain_log_scale(axes: Axes, which: str) -> None:
    """Matplotlib's own labels for it are formulas, which are off."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _short(name: str) -> str:
    return textwrap.shorten(name, 60, placeholder="...") if " " in name else name[:60]


def _look(comparison: Comparison, setting: str) -> dict[str, Any]:
    index = comparison.settings.index(setting)
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def _curves(comparison: Comparison, name: str, label: str, logarithmic: bool) -> Figure:
    shown = {}

    def draw(axes: Axes, env: str) -> None:
        positive = False
        for setting in comparison.settings:
            if curve := comparison.curve(env, setting, name):
                steps, estimate = curve
                shown[setting] = look = _look(comparison, setting)
                axes.plot(steps, estimate.value, **look)
                axes.fill_between(steps, estimate.low, estimate.high, color=look["color"], alpha=0.18, linewidth=0)
                positive |= bool(np.any(estimate.value > 0))
        if logarithmic and positive:
            plain_log_scale(axes, "y")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(xlabel="Steps", ylabel=label)

    figure = panels(comparison.envs, draw, below=0.5)
    width = figure.get_figwidth()
    columns = max(1, int(width / (0.8 + 0.09 * max(map(len, map(_short, shown))))))
    figure.set_figheight(figure.get_figheight() + 0.22 * (len(shown) // columns))
    handles = [Line2D([], [], **look) for look in shown.values()]
    figure.legend(handles, list(map(_short, shown)), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _intervals(axes: Axes, estimates: dict[str, Estimate], colours: Sequence[str]) -> None:
    for row, (estimate, colour) in enumerate(zip(estimates.values(), colours, strict=True)):
        axes.plot(
            [estimate.low, estimate.high], [row, row], color=colour, linewidth=7, alpha=0.35, solid_capstyle="butt"
        )
        axes.plot(estimate.value, row, "|", color=colour, markersize=14, markeredgewidth=2.5)
    axes.set_yticks(range(len(estimates)), list(map(_short, estimates)))
    axes.set_ylim(len(estimates) - 0.5, -0.5)


def _final_scores(comparison: Comparison) -> Figure:
    def draw(axes: Axes, env: str) -> None:
        means = {setting: mean for (task, setting), mean in comparison.means.items() if task == env}
        _intervals(axes, means, [_look(comparison, setting)["color"] for setting in means])
        for row, setting in enumerate(means):
            scores = comparison.scores[env, setting]
            axes.plot(scores, np.full(len(scores), row), ".", color="0.25", markersize=4)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_xlabel("Final score (dots are seeds)")

    envs = list(dict.fromkeys(env for env, _ in comparison.means))
    return panels(envs, draw, height=1.3 + 0.3 * len(comparison.settings))


def _aggregates(comparison: Comparison) -> Figure:
    means = comparison.interquartile_means
    leader = max(means, key=lambda setting: means[setting].value)
    chances = {}
    for (a, b), chance in comparison.improvements.items():
        if leader in (a, b):
            chances[b if a == leader else a] = chance if a == leader else Estimate(*(1 - x for x in chance))

    def draw(axes: Axes, title: str) -> None:
        estimates = means if title.startswith("Inter") else chances
        _intervals(axes, estimates, [_look(comparison, setting)["color"] for setting in estimates])
        axes.set_xlim(min(0, *(np.nanmin(estimate) for estimate in estimates.values())) - 0.03, 1.03)
        axes.set_xlabel("Normalised score" if estimates is means else f"Chance that {_short(leader)} does better")

    return panels(["Interquartile mean", "Probability of improvement"], draw, height=1.3 + 0.3 * len(means))
