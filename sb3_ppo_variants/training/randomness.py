"""A seeded model's own random streams.

The fused engine draws from a generator that is the model's alone. Torch policies, buffers and many environments draw
from the global generators instead. While the model trains, those are set to states that it keeps for them, and
afterwards the caller's are put back. Code between two ``learn`` calls therefore cannot disturb a run.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed

State = dict[str, Any]

#: Held while the global generators are seeded or swapped, so that models in threads get the weights of their seeds.
GLOBAL_GENERATORS = threading.RLock()

# Purposes for derived_seed that no step count or rank is likely to equal.
_FOR_THE_MODEL, _FOR_THE_CALLER = 2**62, 2**62 + 1


class RandomStreams:
    """Until ``capture`` or ``load_state_dict`` is called there are none, and the global generators run on."""

    def __init__(self) -> None:
        self._state: State | None = None
        self._generator: np.random.Generator | None = None
        self._lent_on: th.device | None = None

    @property
    def generator(self) -> np.random.Generator:
        """The model's own while it trains. Without a seed, or outside ``learn``, it draws from NumPy's global one."""
        if self._generator is None or self._lent_on is None:
            return np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
        return self._generator

    def capture(self, device: th.device) -> None:
        """Continue from where the global generators now stand."""
        self._state = _read_globals(device)

    @contextmanager
    def seeding(self, seed: int | None, device: th.device) -> Iterator[None]:
        """For code that seeds the global generators. Where it leaves them is where these streams begin.

        The caller gets other streams, also fixed by the seed: with the same, an evaluation would replay training's.
        """
        with GLOBAL_GENERATORS:
            lent_on, self._lent_on = self._lent_on, device  # so that a nested call leaves the generators as they are
            try:
                yield
            finally:
                self._lent_on = lent_on
            if seed is not None:
                self.capture(device)
                self._generator = np.random.default_rng([seed, _FOR_THE_MODEL])
                if lent_on is None:
                    set_random_seed(derived_seed(seed, _FOR_THE_CALLER))

    @contextmanager
    def lent(self, device: th.device) -> Iterator[None]:
        """Within this, the global generators run on these streams."""
        if self._state is None or self._lent_on is not None:
            yield
            return
        with GLOBAL_GENERATORS:
            if _stand_at(self._state):  # the caller has seeded them again, with the model's own seed
                set_random_seed(derived_seed(np.random.randint(2**31), _FOR_THE_CALLER))
        with globals_preserved(device):
            _write_globals(self._state, device)
            self._lent_on = device
            try:
                yield
            finally:
                self._lent_on = None
                self.capture(device)

    def state_dict(self) -> State | None:
        state = self._state if self._lent_on is None else _read_globals(self._lent_on)
        return {**state, "generator": self._generator.bit_generator.state} if state and self._generator else state

    def load_state_dict(self, state: State) -> None:
        # A stream that the file lacks, such as CUDA's for a model saved on the CPU, stays as it was seeded.
        self._state = {**(self._state or {}), **state}
        if generator_state := self._state.pop("generator", None):
            self._generator = np.random.default_rng()
            self._generator.bit_generator.state = generator_state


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


def _stand_at(state: State) -> bool:
    """Whether Python's or NumPy's global generator is where ``state`` has it."""
    now = _read_globals(th.device("cpu"))
    same_numpy = all(np.array_equal(now["numpy"]["state"].get(key), x) for key, x in state["numpy"]["state"].items())
    return same_numpy or np.array_equal(now["python"][1], state["python"][1])


def _read_globals(device: th.device) -> State:
    with GLOBAL_GENERATORS:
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
    with GLOBAL_GENERATORS:
        random.setstate((version, tuple(words.tolist()), spare_gaussian))
        np.random.set_state(state["numpy"])
        th.set_rng_state(th.tensor(state["torch"], device="cpu"))
        if device.type == "cuda" and "cuda" in state:
            th.cuda.set_rng_state(th.tensor(state["cuda"], device="cpu"), device)
