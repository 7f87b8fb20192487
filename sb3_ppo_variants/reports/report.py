"""Writes a report: pictures, two CSV files and a Markdown page."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.config.run_config import blamed_on
from sb3_ppo_variants.files import Output, starts_with
from sb3_ppo_variants.reports import plots
from sb3_ppo_variants.reports.comparison import Comparison
from sb3_ppo_variants.reports.reading import RunResult, read_runs
from sb3_ppo_variants.reports.text import markdown_table, markdown_text, with_interval
from sb3_ppo_variants.runs.csv_files import table_bytes
from sb3_ppo_variants.runs.layout import ENDED, SCORES, cut_remark
from sb3_ppo_variants.runs.results_table import FORMAT_1_COLUMNS

_SCORE_MEANINGS = {
    "eval": "the mean return of the last model in its final evaluation",
    "train": "the mean return of its last 100 training episodes",
}
_PAGE = "report.md"
_HEADERS = {"runs.csv": FORMAT_1_COLUMNS, "scores.csv": ("env", "setting", "seeds", "mean", "low", "high")}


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
    root, outputs = Path(directory), report_outputs(directory, output)
    runs, unreadable = read_runs(root, score, [Path(table) for table in results])
    with blamed_on("report"):
        check_choice("score", score, [*SCORES, *dict.fromkeys(name for run in runs for name in run.metrics)])
    criterion = "reward" if score in SCORES else score
    minimize |= any(run.entry.get("minimize") and run.entry.get("best_metric", "reward") == criterion for run in runs)
    comparison = Comparison(runs, -1 if minimize else 1)

    problems = [_describe(run, root) for run in runs if run.status != "finished" or run.failed or run.cut_episodes]
    problems += [f"Could not read {message}" for message in unreadable]
    pictures = plots.draw_all(comparison)
    contents = {"runs.csv": _runs_table(runs), "scores.csv": _scores_table(comparison), **pictures}
    contents[_PAGE] = _page(comparison, score, problems, list(pictures)).encode()
    for name, file in outputs.items():
        file.write(contents[name]) if name in contents else file.remove()
    return Report(outputs[_PAGE].path, comparison, problems)


def report_outputs(directory: str | os.PathLike[str], output: str | os.PathLike[str] | None) -> dict[str, Output]:
    """:raises ConfigError: If one of the report's files would replace something else"""
    folder = Path(directory, "report") if output is None else Path(output)

    def is_in_unmarked_report(path: Path) -> bool:
        """Version 0.1.0 kept no record of its outputs, but its page says that it is one, and names the pictures."""
        page = (folder / _PAGE).read_text("utf-8", "replace") if (folder / _PAGE).is_file() else ""
        if not re.match(r"# Report\n\n\d+ runs\. A run's score is", page):
            return False
        return starts_with(",".join(_HEADERS[path.name]))(path) if path.name in _HEADERS else path.name in _PAGE + page

    return {
        name: Output(folder / name, "report", is_in_unmarked_report) for name in (*_HEADERS, *plots.CAPTIONS, _PAGE)
    }


def _runs_table(runs: list[RunResult]) -> bytes:
    metrics = list(dict.fromkeys(name for run in runs for name in run.metrics))
    rows = (
        [
            *(run.env, run.setting, run.entry.get("seed"), run.timesteps, run.status, run.score),
            *(*map(run.metrics.get, metrics), run.cut_episodes),
        ]
        for run in runs
    )
    return table_bytes([*_HEADERS["runs.csv"], *metrics, "cut_episodes"], rows)


def _scores_table(comparison: Comparison) -> bytes:
    rows = (
        [*key, len(comparison.scores[key]), *map(float, mean), *comparison.failures_and_cuts(*key)]
        for key, mean in comparison.means.items()
    )
    return table_bytes([*_HEADERS["scores.csv"], "failures", "cut_episodes"], rows)


def _describe(run: RunResult, root: Path) -> str:
    if run.status not in ENDED:
        fate = "left out of the final scores"
    elif run.failed:
        fate = "counted as the task's worst" + ", having no score" * (run.score is None)
    else:
        fate = "counted" + f" with {cut_remark(run.cut_episodes)}" * bool(run.cut_episodes)
    what = f"{run.env}, {run.setting}, seed {run.entry.get('seed')} ({os.path.relpath(run.folder, root)})"
    return f"{what}: {run.status} at {run.timesteps:,} of {run.budget:,} steps, {fate}. {run.note}".strip()


def _page(comparison: Comparison, score: str, problems: list[str], pictures: list[str]) -> str:
    meaning = _SCORE_MEANINGS.get(score) or f"the mean {markdown_text(score)} of its final evaluation"
    parts = [
        "# Report",
        f"{len(comparison.runs)} runs. A run's score is {meaning}. Intervals and bands are 95% "
        "percentile bootstraps over seeds, which are too narrow with fewer than about five.",
        "## Final scores",
        markdown_table(
            ["Env", "Setting", "Seeds", "Mean (interval)"],
            ([*key, len(scores), comparison.described_mean(*key)] for key, scores in comparison.scores.items()),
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
    parts += ["## Pictures", *(f"![{markdown_text(plots.CAPTIONS[file])}]({file})" for file in pictures)]
    return "\n\n".join(parts) + "\n"
