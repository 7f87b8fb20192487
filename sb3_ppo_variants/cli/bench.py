"""Train a suite: environments x named settings x seeds. Repeat the command to resume it."""

import argparse
from collections import Counter
from pathlib import Path

from sb3_ppo_variants.cli.console import say
from sb3_ppo_variants.cli.flags import add_baseline_flag, add_override_flags, overrides_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        metavar="SUITE",
        help="a YAML file, or a shipped suite: classic, configs, configs_zoo, recipes, table1, table1_random, "
        "same_learning or ant",
    )
    parser.add_argument("--run-dir", metavar="DIR", type=Path, help="default: runs/ and the suite's name")
    parser.add_argument("--seeds", type=int, metavar="N", help="run seeds 0 to N-1, in place of the suite's")
    parser.add_argument("--n-jobs", type=int, metavar="N", help="worker processes (default: one a core)")
    parser.add_argument("--dask-scheduler", metavar="ADDRESS", help="run on this Dask cluster instead")
    parser.add_argument("--results", metavar="CSV", help="keep a row a run here, and skip the runs that have one")
    parser.add_argument("--score", default="eval", help="for --results: eval (default), train, or a metric")
    add_baseline_flag(parser)
    add_override_flags(parser)
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and do nothing else")


def run(args: argparse.Namespace) -> int:
    from sb3_ppo_variants.config.suites import load_suite
    from sb3_ppo_variants.runs.sweeps import bench, run_dir_of

    configs = load_suite(args.suite, args.seeds, args.baseline, **overrides_from(args))
    root = args.run_dir or Path("runs", Path(args.suite).stem)
    remarks = [f"{c.env_id}: {c.source}" for c in configs]
    remarks += [f"{c.env_id}, {c.label}: {note}" for c in configs for note in c.notes]
    for remark in dict.fromkeys(remarks):
        say(remark)
    if args.dry_run:
        for config in configs:
            print(f"{run_dir_of(config, root)}  {config['n_timesteps']:,} steps  from {config.source}")
        return 0

    outcomes = bench(
        configs,
        root,
        args.n_jobs,
        dask_scheduler=args.dask_scheduler,
        progress_bar=not args.no_progress,
        results=args.results,
        score=args.score,
    )
    for outcome in outcomes:
        if outcome.error or outcome.note:
            print(f"{outcome.status}: {outcome.run_dir}: {outcome.error or outcome.note}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"{', '.join(f'{n} {status}' for status, n in counts.items())}. To compare them: ppo-variants report {root}")
    return int("failed" in counts)
