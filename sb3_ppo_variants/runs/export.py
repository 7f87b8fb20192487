"""A run's deterministic policy as one ONNX file, from raw observations to env actions."""

import io
import json
import os
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.config.expressions import name_and_options
from sb3_ppo_variants.engines.eager.distributions import Unvalidated
from sb3_ppo_variants.errors import ConfigError, missing_extra
from sb3_ppo_variants.files import write_atomically
from sb3_ppo_variants.runs.export_graph import PLAIN, ExportGraph
from sb3_ppo_variants.runs.stored import StoredRun

OPSET = 17


@dataclass(frozen=True)
class Export:
    """``inputs`` gives each one's dtype and shape. ``left_out`` names the wrappers that the caller must apply."""

    path: Path
    inputs: dict[str, str]
    outputs: list[str]
    left_out: list[str]


def export(
    run_dir: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, *, best: bool = False
) -> Export:
    """Write the policy of a run folder, ours or RL Zoo's, or of a zip. It is checked against ``load_agent`` first.

    :param output: By default the model's own path, ending in ``.onnx``
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise missing_extra("onnx", "Export", "onnx onnxruntime")
    import onnx

    run = StoredRun.at(Path(run_dir), best)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of wrappers left out, which the result lists, and of tracing
        agent = run.read().agent("cpu")
        graph, content = ExportGraph(agent), io.BytesIO()
        example = graph.example(2)
        axes = {name: {0: "batch"} for name in [*example, *graph.outputs]}
        with Unvalidated():
            # The tracer follows SB3's Python-side dispatch on spaces and distributions, whatever the policy.
            names: dict[str, Any] = {"input_names": list(example), "output_names": graph.outputs, "dynamic_axes": axes}
            inputs = tuple(map(th.from_numpy, example.values()))
            th.onnx.export(graph, inputs, content, opset_version=OPSET, dynamo=False, **names)  # type: ignore[arg-type]

    calls = [
        call for key in ("env_wrapper", "vec_env_wrapper") for call in (run.config.get(key, ()) if run.config else ())
    ]
    named = [name_and_options(call)[0] for call in calls]
    included = {type(wrapper).__name__ for wrapper in graph.wrappers}
    left_out = [name for name in named if name.rpartition(".")[2] not in included]
    left_out += [name for name in agent.preprocessing.foreign_wrappers if not any(x.endswith(name) for x in left_out)]
    model = onnx.load_from_string(content.getvalue())
    onnx.helper.set_model_props(model, {"format_version": "1", "wrappers_left_out": json.dumps(left_out)})
    kept = [each.name for each in model.graph.input]
    _check(model.SerializeToString(), graph, agent, kept)
    path = run.file.with_suffix(".onnx") if output is None else Path(output)
    write_atomically(path, model.SerializeToString())
    shapes = {
        name: f"{example[name].dtype} ({', '.join(map(str, ['batch', *example[name].shape[1:]]))})" for name in kept
    }
    return Export(path, shapes, graph.outputs, left_out)


def _check(model: bytes, graph: ExportGraph, agent: Agent, inputs: list[str]) -> None:
    """A trace records one path through a custom policy's code, so try it on other inputs and another batch size."""
    import onnxruntime

    example = graph.example(3)
    actual = onnxruntime.InferenceSession(model).run(None, {name: example[name] for name in inputs})[0]
    is_dict = isinstance(agent.observation_space, spaces.Dict)
    observation = {key: example[key] for key in graph.parts} if is_dict else example[PLAIN]
    expected, _ = agent.predict(observation, deterministic=True, action_masks=example.get("action_masks"))
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-3, atol=1e-4):
        raise ConfigError("The exported policy acts otherwise than the original: its code cannot be traced")
