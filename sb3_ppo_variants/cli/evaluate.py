"""Score a run's model, with the run's own wrappers, env arguments and normaliser."""

import argparse
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ppo_variants.cli.flags import add_baseline_flag, add_pairs, parse_pairs

if TYPE_CHECKING:
    from sb3_ppo_variants.runs.evaluation import Episode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--episodes", type=int, metavar="N", help="default: as many as in the final evaluation")
    parser.add_argument("--seed", type=int, help="of the first episode (default: the final evaluation's)")
    parser.add_argument("--load-best", action="store_true", help="use best_model.zip rather than the last model")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--deterministic", action="store_true", default=None, help="take the likeliest action")
    actions.add_argument(
        "--stochastic", action="store_false", dest="deterministic", default=None, help="sample actions"
    )
    add_pairs(parser, "--env-kwargs", help="changes to the run's env arguments")
    add_baseline_flag(parser)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write a row for each episode")
    parser.add_argument("--render", action="store_true", help="show the episodes in a window")
    parser.add_argument("--video", metavar="FILE", help="record the first episode as .gif or .mp4")


def run(args: argparse.Namespace) -> int:
    from sb3_ppo_variants.reports.statistics import paired_differences
    from sb3_ppo_variants.reports.text import with_interval
    from sb3_ppo_variants.runs.stored_evaluation import episodes_file, episodes_table, evaluate

    table = episodes_file(args.csv) if args.csv else None
    shared = {"seed": args.seed, "best": args.load_best, "env_kwargs": parse_pairs(args.env_kwargs)}
    played = {rule: evaluate(args.run_dir, args.episodes, baseline=rule, **shared) for rule in args.baseline}
    own = evaluate(
        args.run_dir, args.episodes, deterministic=args.deterministic, render=args.render, video=args.video, **shared
    )
    _describe("Score", own)
    for rule, episodes in played.items():
        _describe(f"Baseline {rule}", episodes)
        figures = ([{"reward": each.reward, **each.metrics} for each in side] for side in (own, episodes))
        for name, difference in paired_differences(*figures).items():
            print(f"  paired difference in {name}, model less baseline: {with_interval(difference)}")
    if table:
        table.write(episodes_table({"model": own, **played}))
    return 0


def _describe(title: str, episodes: "list[Episode]") -> None:
    from sb3_ppo_variants.reports.text import number, with_spread
    from sb3_ppo_variants.runs.evaluation import count_cut, means_of

    rewards, length = [each.reward for each in episodes], statistics.fmean(each.length for each in episodes)
    score = with_spread(statistics.fmean(rewards), statistics.pstdev(rewards), len(episodes), count_cut(episodes))
    print(f"{title}: {score} (from {number(min(rewards), 2)} to {number(max(rewards), 2)}; mean length {length:.1f})")
    for name, value in list(means_of(episodes).items())[1:]:
        print(f"  {name}: {value:.4g}")
