"""Compare the runs under a folder: curves, final scores and aggregates, with intervals."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("-o", "--output", metavar="DIR", help="default: DIR/report")
    parser.add_argument(
        "--score",
        choices=("eval", "train"),
        default="eval",
        help="the final evaluation, or the last 100 training episodes",
    )


def run(args: argparse.Namespace) -> int:
    from sb3_ppo_variants.experiments.reports.report import report
    from sb3_ppo_variants.experiments.reports.text import with_interval

    result = report(args.directory, args.output, args.score)
    means = result.comparison.means
    widths = [max((len(key[column]) for key in means), default=0) for column in (0, 1)]
    for (env, setting), mean in means.items():
        seeds = len(result.comparison.scores[env, setting])
        print(f"{env:{widths[0]}}  {setting:{widths[1]}}  {with_interval(mean)}  n={seeds}")
    for problem in result.problems:
        print(problem)
    print(f"Page, pictures and tables: {result.page}")
    return 0
