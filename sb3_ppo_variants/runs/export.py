"""A run's deterministic policy as one ONNX file, from raw observations to env actions."""

import io
import json
import os
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.config.expressions import name_and_options
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.envs.preprocessing import PLAIN, STAGES, parts_of
from sb3_ppo_variants.errors import ConfigError, missing_extra
from sb3_ppo_variants.files import Output
from sb3_ppo_variants.policies.inspection import Unvalidated
from sb3_ppo_variants.policies.recurrence import can_step_by_cells, is_recurrent_policy, processing_with
from sb3_ppo_variants.runs.stored import StoredRun

OPSET = 17
_LEFT_OUT = "wrappers_left_out"  # a key of the file's metadata


@dataclass(frozen=True)
class Export:
    """``inputs`` gives each one's dtype and shape. ``left_out`` names the wrappers that the caller must apply."""

    path: Path
    inputs: dict[str, str]
    outputs: list[str]
    left_out: list[str]


def export(
    run_dir: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    best: bool = False,
    leave_out_wrappers: bool = False,
) -> Export:
    """Write the policy of a run folder, ours or RL Zoo's, or of a zip. It is checked against ``load_agent`` first.

    :param output: By default the model's own path, ending in ``.onnx``
    :param leave_out_wrappers: As for ``load_agent``. The result lists them
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise missing_extra("onnx", "Export", "onnx onnxruntime")
    import onnx

    run = StoredRun.at(Path(run_dir), best)
    path = run.file.with_suffix(".onnx") if output is None else Path(output)
    destination = Output(path, "policy", lambda file: _LEFT_OUT.encode() in file.read_bytes())
    agent = run.read().agent("cpu")
    if not leave_out_wrappers:
        with blamed_on(str(run.file)):
            agent.preprocessing.require_whole("pass --leave-out-wrappers (in Python, leave_out_wrappers=True)")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tracing
        graph, content = _Graph(agent), io.BytesIO()
        example = graph.example(2)
        axes = {name: {0: "batch"} for name in [*example, *graph.outputs]}
        with Unvalidated():
            # The tracer follows SB3's Python-side dispatch on spaces and distributions, whatever the policy.
            names: dict[str, Any] = {"input_names": list(example), "output_names": graph.outputs, "dynamic_axes": axes}
            inputs = tuple(map(th.from_numpy, example.values()))
            th.onnx.export(graph, inputs, content, opset_version=OPSET, dynamo=False, **names)  # type: ignore[arg-type]

    left_out = _wrappers_left_out(run.config, agent)
    model = onnx.load_from_string(content.getvalue())
    onnx.helper.set_model_props(model, {"format_version": "1", _LEFT_OUT: json.dumps(left_out)})
    kept = [each.name for each in model.graph.input]
    _check(model.SerializeToString(), graph, agent, kept)
    destination.write(model.SerializeToString())
    shapes = {
        name: f"{example[name].dtype} ({', '.join(map(str, ['batch', *example[name].shape[1:]]))})" for name in kept
    }
    return Export(path, shapes, graph.outputs, left_out)


def _wrappers_left_out(config: RunConfig | None, agent: Agent) -> list[str]:
    """The config's wrappers that count as part of the env, and any others that cannot be rebuilt."""
    calls = [call for key in ("env_wrapper", "vec_env_wrapper") for call in (config.get(key, ()) if config else ())]
    included = {cls.__name__ for stage in agent.preprocessing.stages for cls in STAGES[stage["kind"]].classes}
    named = {name: name.rpartition(".")[2] for name, _ in map(name_and_options, calls)}
    unnamed = [name for name in agent.preprocessing.foreign_wrappers if name not in named.values()]
    return [name for name, short in named.items() if short not in included] + unnamed


def _check(model: bytes, graph: "_Graph", agent: Agent, inputs: list[str]) -> None:
    """A trace records one path through a custom policy's code, so try it on other inputs and another batch size."""
    import onnxruntime

    example = graph.example(3)
    actual = onnxruntime.InferenceSession(model).run(None, {name: example[name] for name in inputs})[0]
    is_dict = isinstance(agent.observation_space, spaces.Dict)
    observation = {key: example[key] for key in graph.parts} if is_dict else example[PLAIN]
    expected, _ = agent.predict(observation, deterministic=True, action_masks=example.get("action_masks"))
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-3, atol=1e-4):
        raise ConfigError("The exported policy acts otherwise than the original: its code cannot be traced")


class _Graph(nn.Module):
    """What ``Agent.predict`` does, in torch. Frame stacks and LSTM state go in and come out, and start as zeros."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy: Any = agent.policy.eval()
        self.parts = parts_of(agent.observation_space)
        self._chain, self._masked = agent.chain, agent.use_masking
        self._states = dict(agent.chain.blank_frames)
        if is_recurrent_policy(self.policy):
            shape = (self.policy.lstm_actor.num_layers, self.policy.lstm_actor.hidden_size)
            self._states |= dict.fromkeys(("lstm_hidden", "lstm_cell"), np.zeros(shape, np.float32))
        self.outputs = ["action", *(f"next_{name}" for name in self._states)]
        self._inputs = [*self.parts, *["action_masks"] * self._masked, *self._states]
        if clashes := {name for name in self.parts if [*self._inputs, *self.outputs].count(name) > 1}:
            raise ConfigError(
                f"The observation keys {sorted(clashes)} are also names of the export's inputs or outputs"
            )

    def example(self, rows: int) -> dict[str, np.ndarray]:
        example = {}
        for name, space in self.parts.items():
            space.seed(rows)
            example[name] = np.array([space.sample() for _ in range(rows)], space.dtype)
        if self._masked:
            example["action_masks"] = np.ones((rows, sum(ActionLayout(self.policy.action_space).mask_sizes)), bool)
        return example | {name: np.stack([state] * rows) for name, state in self._states.items()}

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        inputs = dict(zip(self._inputs, tensors, strict=True))
        observation = self._chain.to_policy({key: inputs[key] for key in self.parts}, inputs, th)
        masks = {"action_masks": inputs["action_masks"]} if self._masked else {}
        if is_recurrent_policy(self.policy):
            state = tuple(inputs[name].transpose(0, 1) for name in ("lstm_hidden", "lstm_cell"))
            with processing_with(self.policy, _lstm_step) if can_step_by_cells(self.policy) else nullcontext():
                distribution, state = self.policy.get_distribution(observation, state, 0 * state[0][0, :, 0], **masks)
            action = distribution.mode()
            inputs["lstm_hidden"], inputs["lstm_cell"] = (part.transpose(0, 1) for part in state)
        else:
            action = self.policy._predict(observation, deterministic=True, **masks)
        return self._chain.to_env(self._in_action_space(action), th), *(inputs[name] for name in self._states)

    def _in_action_space(self, action: th.Tensor) -> th.Tensor:
        space = self.policy.action_space
        action = action.reshape(-1, *space.shape)
        if not isinstance(space, spaces.Box):
            return action.long()
        low, high = th.tensor(space.low).float(), th.tensor(space.high).float()
        return low + 0.5 * (action + 1) * (high - low) if self.policy.squash_output else action.max(low).min(high)


def _lstm_step(features: th.Tensor, state: Any, _: Any, lstm: nn.LSTM) -> tuple[th.Tensor, Any]:
    """One step with no branch on episode starts, which a trace would freeze."""
    outputs, state = lstm(features[None], state)
    return outputs[0], state
