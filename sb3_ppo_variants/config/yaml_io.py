"""Reads users' YAML as plain data, within limits, and writes ours."""

import io
import warnings
from collections import OrderedDict
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from sb3_ppo_variants.checks import did_you_mean
from sb3_ppo_variants.errors import ConfigError

SHIPPED = Path(__file__).with_name("shipped")
MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
_DUMPED_BY_THE_ZOO = b"!!python/object/apply:collections.OrderedDict"

#: Keys for which null is a setting of its own, so that a value left blank by accident must not pass for it.
NULL_IS_A_VALUE = ("batch_size", "max_grad_norm")

# RL Zoo reads YAML 1.1, where these are not text, and the text "no" would pass for true. People also type None.
_BARE_WORDS = {"yes": "bool", "no": "bool", "on": "bool", "off": "bool", "none": "null"}


class _PythonTagsAsData(SafeConstructor):
    def as_data(self, kind: str, node: Node) -> Any:
        if isinstance(node, ScalarNode):
            return kind.removeprefix("name:") if kind.startswith("name:") else node.value
        if isinstance(node, MappingNode):
            return self.construct_mapping(node, deep=True)
        items = self.construct_sequence(node, deep=True)
        if kind.endswith("collections.OrderedDict"):
            return OrderedDict(*items)
        return tuple(items) if kind == "tuple" else items


_PythonTagsAsData.yaml_multi_constructors = {"tag:yaml.org,2002:python/": _PythonTagsAsData.as_data}


def read_mapping(path: Path, python_tags_as_data: bool = False) -> dict[Any, Any]:
    """A file that RL Zoo dumped gives an ``OrderedDict``, and the Python objects in it become plain data.

    :param python_tags_as_data: Read any file in that way
    """
    if path.suffix == ".py":
        raise ConfigError(
            f"{path}: a config is read as YAML and never run, so it cannot be a Python file. Write its entry as YAML, "
            "or pass it from your own script: load_config(env_id, **hyperparams[env_id])"
        )
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = did_you_mean(path.name, (other.name for other in path.parent.glob("*.y*ml") if other != path))
        raise ConfigError(f"{path}: {error.strerror}.{hint}") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KB")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    if python_tags_as_data or _DUMPED_BY_THE_ZOO in content[:100]:
        yaml.Constructor = _PythonTagsAsData
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of reused anchors, which YAML allows
            root = yaml.compose(content)
        if root is not None:
            _prepare(root, count(1), depth=1)
        data = None if root is None else yaml.constructor.construct_document(root)
    except MaxDepthExceededError as error:
        raise ConfigError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels") from error
    except (YAMLError, ValueError, TypeError) as error:
        hint = ". The file has non-breaking spaces: use plain ones" if "\xa0".encode() in content else ""
        raise ConfigError(f"{path}: {_describe(error)}{hint}") from error
    if not isinstance(data, dict):
        raise ConfigError(
            f"{path}: expected 'name: value' lines, found {'nothing' if data is None else repr(data)[:60]}"
        )
    return data


def to_text(data: dict[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = MAX_BYTES
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.representer.add_representer(str, _represent_text)
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()


def _represent_text(representer: Any, text: str) -> Node:
    return representer.represent_scalar("tag:yaml.org,2002:str", text, "'" if _is_bare_word(text) else None)


def _is_bare_word(text: str) -> bool:
    # A lower-case "none" is a usual value for a text option.
    return text.lower() in _BARE_WORDS and text != "none"


def _prepare(node: Node, counter: Any, depth: int, is_key: bool = False) -> None:
    """Walk the document as if its aliases were expanded, to enforce the limits and to tag bare words."""
    if next(counter) > MAX_VALUES:
        raise ValueError(f"its aliases expand past the limit of {MAX_VALUES:,} values")
    if depth > MAX_DEPTH:
        raise ValueError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(node, ScalarNode):
        if not is_key and node.style is None and _is_bare_word(node.value):
            node.tag = f"tag:yaml.org,2002:{_BARE_WORDS[node.value.lower()]}"
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            if key.value in NULL_IS_A_VALUE and value.value == "" and value.style is None:
                raise ValueError(f"line {key.start_mark.line + 1}: {key.value} has no value: give one, or write null")
            _prepare(key, counter, depth + 1, is_key=True)
            _prepare(value, counter, depth + 1)
    else:
        for item in node.value:
            _prepare(item, counter, depth + 1)


def _describe(error: Exception) -> str:
    if mark := getattr(error, "problem_mark", None):
        problem = " ".join(filter(None, (getattr(error, "context", ""), getattr(error, "problem", ""))))
        return f"line {mark.line + 1}: {problem[:300]}"
    if hasattr(error, "position"):
        return f"not UTF-8 or UTF-16 text, at byte {error.position}: save it as UTF-8"
    return str(error)
