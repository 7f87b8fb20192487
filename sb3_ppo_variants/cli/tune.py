"""Search hyperparameters with Optuna, and check the best on fresh seeds. Repeat the command to resume it."""

import argparse
from collections import Counter
from pathlib import Path

from sb3_ppo_variants.cli.console import say
from sb3_ppo_variants.cli.flags import COMMAND_LINE, add_config_flags, config_from

_PASSED_ON = (
    *("n_trials", "timeout", "n_jobs", "search", "seeds_per_trial", "n_evaluations", "trial_timeout"),
    *("n_finalists", "final_seeds", "storage", "study_name", "heartbeat"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--seed", help="of the study and its trials (default: 0)")
    parser.add_argument("--run-dir", metavar="DIR", type=Path, help="default: runs/ENV/tune_OBJECTIVE")
    parser.add_argument("--n-trials", type=int, metavar="N", help="the study's total, across restarts (default: 50)")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="start no trial after this long")
    parser.add_argument("--n-jobs", type=int, metavar="N", help="worker processes (default: one a core)")
    parser.add_argument("--search-space", metavar="SPACE", help="a YAML file, or module:function")
    parser.add_argument("--search", nargs="+", choices=("objective", "value_clipping"), help="search these too")
    parser.add_argument("--seeds-per-trial", type=int, metavar="N", help="default: 1")
    parser.add_argument("--n-evaluations", type=int, metavar="N", help="chances to prune a trial (default: 5)")
    parser.add_argument("--eval-episodes", metavar="N", help="episodes of each of those")
    parser.add_argument("--pruner", choices=("percentile", "none"), default="percentile")
    parser.add_argument("--trial-timeout", type=float, metavar="SECONDS", help="default: ten times the base config's")
    parser.add_argument("--n-finalists", type=int, metavar="N", help="trials to retrain beside the base (default: 3)")
    parser.add_argument("--final-seeds", type=int, metavar="N", help="fresh seeds for each (default: 5)")
    parser.add_argument("--storage", metavar="URL", help="postgresql://... (default: a journal in the run folder)")
    parser.add_argument("--study-name", metavar="NAME")
    parser.add_argument("--heartbeat", type=int, metavar="SECONDS", help="with a database (default: 10)")


def run(args: argparse.Namespace) -> int:
    from sb3_ppo_variants.config.expressions import Code
    from sb3_ppo_variants.config.run_config import blamed_on
    from sb3_ppo_variants.reports.text import number, with_interval
    from sb3_ppo_variants.runs.layout import folder_name
    from sb3_ppo_variants.studies.records import outcome_of
    from sb3_ppo_variants.studies.study import tune

    config = config_from(args, "seed", "eval_episodes")
    options = {key: value for key in _PASSED_ON if (value := getattr(args, key)) is not None}
    space = args.search_space
    if space and ":" in space and not space.endswith((".yml", ".yaml")):
        with blamed_on(COMMAND_LINE, "--search-space"):
            space = Code(space).load()
    run_dir = args.run_dir or Path("runs", folder_name(config.env_id), f"tune_{folder_name(config.label)}")
    say(f"Base config: {config.source}\nRun folder: {run_dir}")

    options |= {"n_threads": config["n_threads"] if args.n_threads else 1, "pruning": args.pruner != "none"}
    result = tune(config, run_dir, search_space=space, progress_bar=not args.no_progress, **options)
    print(f"Trials: {', '.join(f'{n} {name}' for name, n in Counter(map(outcome_of, result.trials)).items())}")
    print(f"{'':16}{'in the search':>14}  on fresh seeds")
    for each in result.finalists:
        search_score = "-" if each.search_score is None else number(each.search_score, 1)
        print(f"{each.name:16}{search_score:>14}  {'; '.join([with_interval(each.estimate), *each.remarks])}")
    print(f"{result.verdict}\nTo train it: ppo-variants train --conf-file {run_dir / 'best.yml'}")
    return 0
