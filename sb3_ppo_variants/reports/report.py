"""Writes a report: pictures, two CSV files and a Markdown page."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.config.run_config import blamed_on
from sb3_ppo_variants.files import write_atomically
from sb3_ppo_variants.reports import plots
from sb3_ppo_variants.reports.comparison import Comparison
from sb3_ppo_variants.reports.results import RunResult, read_runs
from sb3_ppo_variants.reports.text import markdown_table, markdown_text, with_interval
from sb3_ppo_variants.runs.score_table import SCORES, Row
from sb3_ppo_variants.runs.tables import write_csv

_SCORE_MEANINGS = {
    "eval": "the mean return of the last model in its final evaluation",
    "train": "the mean return of its last 100 training episodes",
}
_FATES = {"diverged": "counted with the score that it had reached", "stopped": "counted"}


@dataclass(frozen=True)
class Report:
    page: Path
    comparison: Comparison
    problems: list[str]  # a line for each run that did not simply finish


def report(
    directory: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    score: str = "eval",
    minimize: bool = False,
    results: Sequence[str | os.PathLike[str]] = (),
) -> Report:
    """Compare the runs under a directory.

    :param output: The folder to write to; by default, ``report`` inside the directory
    :param score: ``"eval"`` for each run's final evaluation, ``"train"`` for its last 100 episodes, or a metric
    :param minimize: Whether lower scores are better. A config that minimises that metric says so by itself
    :param results: Tables from ``bench``, whose rows stand in for runs whose folders are gone
    """
    root = Path(directory)
    runs, unreadable = read_runs(root, score, [Path(table) for table in results])
    with blamed_on("report"):
        check_choice("score", score, [*SCORES, *dict.fromkeys(name for run in runs for name in run.metrics)])
    minimize = minimize or any(run.entry.get("minimize") and run.entry.get("best_metric") == score for run in runs)
    comparison = Comparison(runs, -1 if minimize else 1)
    folder = root / "report" if output is None else Path(output)
    folder.mkdir(parents=True, exist_ok=True)

    problems = [_describe(run, root) for run in runs if run.status != "finished"]
    problems += [f"Could not read {message}" for message in unreadable]
    metrics = list(dict.fromkeys(name for run in runs for name in run.metrics))
    write_csv(
        folder / "runs.csv",
        [*Row._fields, *metrics],
        (
            [
                run.env,
                run.setting,
                run.entry.get("seed"),
                run.timesteps,
                run.status,
                run.score,
                *map(run.metrics.get, metrics),
            ]
            for run in runs
        ),
    )
    write_csv(
        folder / "scores.csv",
        ["env", "setting", "seeds", "mean", "low", "high"],
        ([*key, len(comparison.scores[key]), *map(float, mean)] for key, mean in comparison.means.items()),
    )
    page = _page(comparison, score, problems, plots.draw_all(comparison, folder))
    write_atomically(folder / "report.md", page.encode())
    return Report(folder / "report.md", comparison, problems)


def _describe(run: RunResult, root: Path) -> str:
    fate = _FATES.get(run.status, "left out of the final scores")
    if run.status == "diverged" and run.score is None:
        fate = "counted as the task's worst, having no score yet"
    what = f"{run.env}, {run.setting}, seed {run.entry.get('seed')} ({os.path.relpath(run.folder, root)})"
    return f"{what}: {run.status} at {run.timesteps:,} of {run.budget:,} steps, {fate}. {run.note}".strip()


def _page(comparison: Comparison, score: str, problems: list[str], pictures: dict[str, str]) -> str:
    meaning = _SCORE_MEANINGS.get(score) or f"the mean {markdown_text(score)} of its final evaluation"
    parts = [
        "# Report",
        f"{len(comparison.runs)} runs. A run's score is {meaning}. Intervals and bands are 95% "
        "percentile bootstraps over seeds, which are too narrow with fewer than about five.",
        "## Final scores",
        markdown_table(
            ["Env", "Setting", "Seeds", "Mean (interval)"],
            ([*key, len(comparison.scores[key]), with_interval(mean)] for key, mean in comparison.means.items()),
        ),
    ]
    for title, column, estimates in (
        ("Differences", "Less", comparison.differences_between_two()),
        ("Paired differences from baselines", "Baseline", comparison.differences_from_baselines()),
        ("Metrics", "Metric", comparison.metric_means()),
    ):
        if estimates:
            rows = ([*key, with_interval(estimate)] for key, estimate in estimates.items())
            parts += [f"## {title}", markdown_table(["Env", "Setting", column, "Mean (interval)"], rows)]
    if problems:
        parts += ["## Runs that did not simply finish", "\n".join(f"- {markdown_text(line)}" for line in problems)]
    if comparison.interquartile_means:
        means, chances = comparison.interquartile_means, comparison.improvements
        parts += [
            "## Across tasks",
            f"Over the tasks on which every setting has a score: {markdown_text(', '.join(comparison.shared_envs))}. "
            f"On each, the {'random policy' if comparison.zero else 'worst run'} is 0 and the best run is 1.",
            markdown_table(
                ["Setting", "Mean", "Interquartile mean"],
                (
                    [name, *(with_interval(each[name], 2) for each in (comparison.normalised_means, means))]
                    for name in means
                ),
            ),
            markdown_table(
                ["Setting", "Against", "Probability of improvement"],
                ([*pair, with_interval(chance, 2)] for pair, chance in chances.items()),
            ),
        ]
    parts += ["## Pictures", *(f"![{markdown_text(caption)}]({file})" for file, caption in pictures.items())]
    return "\n\n".join(parts) + "\n"
