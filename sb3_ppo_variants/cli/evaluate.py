"""Score a run's model, with the run's own wrappers, env arguments and normaliser."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from sb3_ppo_variants.cli.flags import add_baseline_flag, add_pairs, parse_pairs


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
    from sb3_ppo_variants.reports.episodes import paired_differences, write_episodes
    from sb3_ppo_variants.reports.text import with_interval
    from sb3_ppo_variants.runs.scoring import evaluate

    shared = {"seed": args.seed, "best": args.load_best, "env_kwargs": parse_pairs(args.env_kwargs)}
    played = {rule: evaluate(args.run_dir, args.episodes, baseline=rule, **shared) for rule in args.baseline}
    own = evaluate(
        args.run_dir, args.episodes, deterministic=args.deterministic, render=args.render, video=args.video, **shared
    )
    _describe("Score", own)
    for rule, episodes in played.items():
        _describe(f"Baseline {rule}", episodes)
        for name, difference in paired_differences(own, episodes).items():
            print(f"  paired difference in {name}, model less baseline: {with_interval(difference)}")
    if args.csv:
        write_episodes(args.csv, {"model": own, **played})
    return 0


def _describe(title: str, episodes: list[Any]) -> None:
    from sb3_ppo_variants.runs.evaluation import means_of

    _, rewards, lengths, _ = zip(*episodes, strict=True)
    print(
        f"{title}: {statistics.fmean(rewards):.2f} +/- {statistics.pstdev(rewards):.2f} over {len(rewards)} episodes "
        f"(from {min(rewards):.2f} to {max(rewards):.2f}; mean length {statistics.fmean(lengths):.1f})"
    )
    for name, value in list(means_of(episodes).items())[1:]:
        print(f"  {name}: {value:.4g}")
