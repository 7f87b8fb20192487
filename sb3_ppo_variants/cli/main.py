"""The entry point. Each command imports its machinery only when it runs, so that ``--help`` is instant."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence

from sb3_ppo_variants import __version__
from sb3_ppo_variants.cli import bench, evaluate, export, report, train, tune
from sb3_ppo_variants.cli.console import exit_on_sigterm, say
from sb3_ppo_variants.errors import ConfigError, NonFiniteError, RankError

_COMMANDS = {"train": train, "eval": evaluate, "tune": tune, "bench": bench, "report": report, "export": export}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 failed or diverged, 2 bad input, and 128 plus its number after a signal."""
    parser = argparse.ArgumentParser(prog="ppo-variants", description="Train and compare PPO's objectives.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    try:
        with exit_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return _COMMANDS[args.command].run(args)
    except (ConfigError, NonFiniteError, RankError, OSError) as error:
        print(f"ppo-variants: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        say("Interrupted")
        return 128 + signal.SIGINT
