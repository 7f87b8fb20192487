"""A seeded model's own random streams.

Policies, buffers and environments draw from the global generators, so the model lends its streams to those while it
trains and gives the caller's back afterwards. Other models, and code between two ``learn`` calls, cannot disturb a run.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th

State = dict[str, Any]


class RandomStreams:
    """Until ``capture`` or ``load_state_dict`` is called there are none, and the global generators run on."""

    def __init__(self) -> None:
        self._state: State | None = None
        self._lent = False

    def capture(self, device: th.device) -> None:
        """Continue from where the global generators now stand."""
        self._state = _read_globals(device)

    @contextmanager
    def lent(self, device: th.device) -> Iterator[None]:
        if self._state is None or self._lent:
            yield
            return
        with globals_preserved(device):
            _write_globals(self._state, device)
            self._lent = True
            try:
                yield
            finally:
                self._lent = False
                self.capture(device)

    def state_dict(self, device: th.device) -> State | None:
        return _read_globals(device) if self._lent else self._state

    def load_state_dict(self, state: State) -> None:
        # A model saved on the CPU has no CUDA stream, so that one stays as it was seeded.
        self._state = {**(self._state or {}), **state}


def derived_seed(seed: int, purpose: int) -> int:
    """A seed below 2**31 that is unrelated to ``seed``, and to those for other purposes."""
    return int(np.random.SeedSequence([seed, purpose]).generate_state(1)[0]) // 2


@contextmanager
def globals_preserved(device: th.device) -> Iterator[None]:
    state = _read_globals(device)
    try:
        yield
    finally:
        _write_globals(state, device)


def _read_globals(device: th.device) -> State:
    version, words, spare_gaussian = random.getstate()
    state = {
        "python": [version, np.array(words, np.uint32), spare_gaussian],
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state().numpy(),
    }
    if device.type == "cuda":
        state["cuda"] = th.cuda.get_rng_state(device).numpy()
    return state


def _write_globals(state: State, device: th.device) -> None:
    version, words, spare_gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), spare_gaussian))
    np.random.set_state(state["numpy"])
    th.set_rng_state(th.tensor(state["torch"], device="cpu"))
    if device.type == "cuda" and "cuda" in state:
        th.cuda.set_rng_state(th.tensor(state["cuda"], device="cpu"), device)
