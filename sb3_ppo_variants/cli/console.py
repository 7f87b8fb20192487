"""A command's side of the terminal: remarks and signals."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


def say(message: str) -> None:
    """Remarks go to stderr, which leaves stdout to results."""
    print(message, file=sys.stderr, flush=True)


def is_first_rank() -> bool:
    from sb3_ppo_variants.training.ranks import place_in_job

    return place_in_job()[0] == 0


@contextmanager
def handling(handler: Callable[[int], None], *signals: signal.Signals) -> Iterator[None]:
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in signals}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def exit_on_sigterm() -> AbstractContextManager[None]:
    """Unwind as after Ctrl-C, so that workers are stopped and locks released."""
    return handling(lambda number: sys.exit(128 + number), signal.SIGTERM)
