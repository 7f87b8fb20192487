"""Flags that the commands share, with RL Zoo's names where it has them, and the config that they describe."""

import argparse
from typing import TYPE_CHECKING, Any

from sb3_ppo_variants.cli.console import is_first_rank, say
from sb3_ppo_variants.errors import ConfigError

if TYPE_CHECKING:
    from sb3_ppo_variants.config.run_config import RunConfig

COMMAND_LINE = "the command line"


def add_pairs(parser: argparse.ArgumentParser, *flags: str, help: str) -> None:
    parser.add_argument(*flags, nargs="+", action="extend", default=[], metavar="KEY:VALUE", help=help)


def parse_pairs(pairs: list[str]) -> dict[str, Any]:
    from sb3_ppo_variants.config.expressions import parse_argument

    parsed = {}
    for pair in pairs:
        key, colon, text = pair.partition(":")
        try:
            if not (colon and text):
                raise ValueError("expected key:value, with no space between")
            parsed[key] = parse_argument(text)
        except ValueError as error:
            raise ConfigError(f"{COMMAND_LINE}, key {key!r}: {error}") from error
    return parsed


def add_override_flags(parser: argparse.ArgumentParser) -> None:
    """Flags that change config keys, for any command that trains."""
    parser.add_argument("-n", "--n-timesteps", help="the step budget of a run, such as 1e6")
    add_pairs(parser, "-params", "--hyperparams", help="config keys to change, such as learning_rate:lin_3e-4")
    parser.add_argument("--gym-packages", nargs="+", metavar="MODULE", help="modules that register envs")
    parser.add_argument("--num-threads", dest="n_threads", metavar="N", help="threads a run")
    parser.add_argument("--vec-env", help="dummy (default), subproc, gymnasium or envpool")
    parser.add_argument("--device", help="auto, cpu or cuda")
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")


def add_baseline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline",
        nargs="+",
        action="extend",
        default=[],
        metavar="RULE",
        help="compare with random, module:function or module:Class",
    )


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """Flags that choose one config."""
    parser.add_argument("--env", metavar="ID", help="the env, and the config entry")
    parser.add_argument("-conf", "--conf-file", metavar="FILE", help="a zoo-style YAML file (default: the shipped one)")
    parser.add_argument(
        "--algo", help="ppo_variant (default), also with _mask, _lstm or _mask_lstm; or ppo, a2c, dqn, trpo"
    )
    parser.add_argument(
        "--objective",
        help="clip, fixed_kl, adaptive_kl, unclipped, reverse_kl, clip_kl, dual_clip, asymmetric_clip or spo",
    )
    parser.add_argument(
        "--recipe",
        help="spinning_up, value_clipped, monte_carlo, kl_penalty, soft_old_policy, q_assisted, vanilla_pg or dqn",
    )
    add_pairs(parser, "--env-kwargs", help="arguments for the env, in place of the entry's")
    add_pairs(parser, "--eval-env-kwargs", help="arguments for the evaluation env (default: the same)")
    parser.add_argument("--metrics", nargs="+", metavar="KEY[:HOW]", help="info keys to record, by last, mean or sum")
    parser.add_argument("--best-metric", metavar="KEY", help="what picks the best model or trial (default: reward)")
    parser.add_argument("--minimize", action="store_true", default=None, help="lower values of it are better")
    add_override_flags(parser)


def overrides_from(args: argparse.Namespace, *more_keys: str) -> dict[str, Any]:
    keys = (
        "algo",
        "objective",
        "recipe",
        "vec_env",
        "n_timesteps",
        "gym_packages",
        "n_threads",
        "device",
        "best_metric",
        "minimize",
        *more_keys,
    )
    overrides = parse_pairs(args.hyperparams)
    overrides |= {key: parse_pairs(x) for key in ("env_kwargs", "eval_env_kwargs") if (x := getattr(args, key, None))}
    if metrics := getattr(args, "metrics", None):
        overrides["metrics"] = parse_pairs([metric if ":" in metric else f"{metric}:last" for metric in metrics])
    given = {key: value for key in keys if (value := getattr(args, key, None)) is not None}
    # As in the Zoo, -1 means "not given" for these.
    unset = [key for key in ("n_timesteps", "seed", "n_threads") if given.get(key) == "-1"]
    return overrides | {key: value for key, value in given.items() if key not in unset}


def config_from(args: argparse.Namespace, *more_keys: str) -> "RunConfig":
    from sb3_ppo_variants.config.config_file import ConfigFile

    overrides = overrides_from(args, *more_keys)
    if getattr(args, "trained_agent", None):
        from sb3_ppo_variants.runs.fine_tuning import fine_tuning_config

        config = fine_tuning_config(args.trained_agent, args.env, args.conf_file, **overrides)
    else:
        config = ConfigFile(args.conf_file).resolve(args.env, overrides, COMMAND_LINE)
    for note in config.notes if is_first_rank() else ():
        say(note)
    return config
