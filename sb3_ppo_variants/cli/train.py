"""Train one run, or finish or extend the one in --run-dir."""

import argparse
import signal
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ppo_variants.cli.console import handling, is_first_rank, say
from sb3_ppo_variants.cli.flags import add_config_flags, config_from
from sb3_ppo_variants.errors import RunInterrupted

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

    from sb3_ppo_variants.config.run_config import RunConfig

_BAR_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument(
        "-i", "--trained-agent", metavar="PATH", help="start from a run folder, ours or RL Zoo's, or a zip"
    )
    parser.add_argument("--seed", help="default: a random one, which is recorded")
    parser.add_argument("--run-dir", metavar="DIR", type=Path, help="default: a new folder under runs/")
    parser.add_argument("--eval-freq", metavar="STEPS", help="default: a tenth of the budget; 0 for only at the end")
    parser.add_argument("--eval-episodes", metavar="N", help="episodes of each periodic evaluation")
    parser.add_argument("--save-freq", metavar="STEPS", help="between checkpoints (default: a tenth of the budget)")
    parser.add_argument(
        "--stop-reward",
        nargs="?",
        const="env",
        metavar="R",
        help="stop at this evaluation score (default: the env's own)",
    )
    parser.add_argument(
        "-tb",
        "--tensorboard-log",
        nargs="?",
        const="",
        metavar="DIR",
        help="log to TensorBoard (default: in the run folder)",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config, and do nothing else")


def run(args: argparse.Namespace) -> int:
    config = config_from(args, "seed", "eval_freq", "eval_episodes", "save_freq", "stop_reward")
    if args.dry_run:
        from sb3_ppo_variants.config.env_checks import completed

        print(completed(config).to_yaml() if is_first_rank() else "", end="")
        return 0

    from sb3_ppo_variants.runs.folder import new_run_dir

    if not is_first_rank():
        return _follow(config)
    with nullcontext(args.run_dir) if args.run_dir else new_run_dir(config) as run_dir:
        return _train(config, run_dir, args)


def _follow(config: "RunConfig") -> int:
    """Rank 0 decides when to stop, and reports. This rank ends well, since torchrun would kill rank 0 otherwise."""
    from sb3_ppo_variants.runs.training import train

    with handling(lambda _: None, signal.SIGINT, signal.SIGTERM), suppress(RunInterrupted):
        train(config)
    return 0


def _train(config: "RunConfig", run_dir: Path, args: argparse.Namespace) -> int:
    from sb3_ppo_variants.runs.layout import folder_name
    from sb3_ppo_variants.runs.training import train

    events = None if args.tensorboard_log is None else run_dir / "tensorboard"
    if args.tensorboard_log:
        events = Path(args.tensorboard_log, folder_name(config.env_id), run_dir.resolve().name)
    received: list[int] = []

    def stop_soon(number: int) -> None:
        if received:
            sys.exit(128 + number)
        received.append(number)
        say("\nStopping after this update. Interrupt again to stop at once, at the last checkpoint.")

    said = len(config.notes)

    def announce(config: "RunConfig", model: "BaseAlgorithm") -> None:
        for note in config.notes[said:]:
            say(note)
        engine = f", {model.active_engine} engine" if hasattr(model, "active_engine") else ""
        say(
            f"Config: {config.source}\n{config.label} on {config.env_id}, seed {config['seed']}, {model.device}{engine}"
        )
        say(
            f"Run folder: {run_dir}" + (f" (resuming from step {model.num_timesteps:,})" if model.num_timesteps else "")
        )

    try:
        with handling(stop_soon, signal.SIGINT, signal.SIGTERM):
            result = train(
                config,
                run_dir,
                progress_bar=not args.no_progress,
                tensorboard_log=events,
                should_stop=lambda: bool(received),
                on_start=announce,
            )
    except RunInterrupted as interruption:
        say(f"{interruption}. To finish, repeat the command with --run-dir {run_dir}")
        return 128 + received[0]
    if result.model is None and "baseline" not in config.settings:
        say(f"{run_dir} has ended already. A larger -n extends a run that did not diverge.")
    _print_summary(result.summary, config.get("best_metric", "reward"))
    return int(result.summary["status"] == "diverged")


def _print_summary(summary: dict[str, Any], criterion: str) -> None:
    from sb3_ppo_variants.reports.text import with_spread

    if evaluations := summary["evaluations"]:
        shown = evaluations[:: -(-len(evaluations) // 20)]
        low, high = min(reward for _, reward in shown), max(reward for _, reward in shown)
        print(f"{'step':>12}  {criterion:>10}")
        for step, reward in shown:
            share = (reward - low) / (high - low) if high > low else 1
            print(f"{step:>12,}  {reward:>10.5g}  {'#' * (1 + round(share * (_BAR_WIDTH - 1)))}")
    steps = f"{summary['num_timesteps']:,} steps ({summary['steps_per_second']:,} a second)"
    if summary["status"] == "diverged":
        print(f"Diverged after {steps}: {summary['error']}")
    else:
        figures = (summary.get(key, 0) for key in ("mean_reward", "std_reward", "n_eval_episodes", "cut_episodes"))
        print(f"{summary['status'].capitalize()} after {steps}. Score: {with_spread(*figures)}")
    for name, value in summary.get("metrics", {}).items():
        print(f"{name}: {value:.4g}")
