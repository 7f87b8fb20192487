"""Compare the runs under a folder: curves, final scores and aggregates, with intervals."""

import argparse

from sb3_ppo_variants.cli.flags import add_baseline_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("-o", "--output", metavar="DIR", help="default: DIR/report")
    parser.add_argument("--score", default="eval", help="eval (default), train (the last 100 episodes), or a metric")
    parser.add_argument("--minimize", action="store_true", help="lower scores are better")
    parser.add_argument("--results", nargs="+", default=[], metavar="CSV", help="add rows that bench --results kept")
    add_baseline_flag(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_ppo_variants.reports.report import report, report_outputs
    from sb3_ppo_variants.reports.text import with_interval

    if args.baseline:
        from sb3_ppo_variants.runs.sweeps import add_baselines

        report_outputs(args.directory, args.output)  # refuses before the baselines are played
        add_baselines(args.directory, args.baseline)
    result = report(args.directory, args.output, args.score, args.minimize, args.results)
    means = result.comparison.means
    widths = [max((len(key[column]) for key in means), default=0) for column in (0, 1)]
    for env, setting in means:
        seeds = len(result.comparison.scores[env, setting])
        print(f"{env:{widths[0]}}  {setting:{widths[1]}}  {result.comparison.described_mean(env, setting)}  n={seeds}")
    for (env, setting, rule), difference in result.comparison.differences_from_baselines().items():
        print(f"{env}: {setting} less {rule}, paired: {with_interval(difference)}")
    for problem in result.problems:
        print(problem)
    print(f"Page, pictures and tables: {result.page}")
    return 0
