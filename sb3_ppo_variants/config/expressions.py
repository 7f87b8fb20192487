"""The Zoo's ``"dict(...)"`` strings: parsed, never executed. Names of classes stay names until a run is built."""

import ast
import pkgutil
from typing import Any

MAX_LENGTH = 10_000

# What the Zoo has in scope when it evaluates these strings.
_SHORTHANDS = {
    "nn": "torch.nn",
    "th": "torch",
    "RMSpropTFLike": "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
}
_WORDS = {"true": True, "false": False, "null": None, "inf": float("inf")}

#: By name, the classes that were put into configs, and what a worker was sent. A notebook's cannot be imported.
NAMED_OBJECTS: dict[str, object] = {}


class Code(str):
    """The dotted name of something to import."""

    @classmethod
    def of(cls, named: type) -> "Code":
        name = cls(f"{named.__module__}.{named.__qualname__}")
        NAMED_OBJECTS[name] = named
        return name

    def load(self) -> Any:
        head, dot, rest = self.partition(".")
        try:
            return pkgutil.resolve_name(_SHORTHANDS.get(head, head) + dot + rest)
        except (ImportError, AttributeError, ValueError) as error:
            if self in NAMED_OBJECTS:
                return NAMED_OBJECTS[self]
            raise ValueError(f"cannot import {str(self)!r}: {error}") from error


def parse(text: str) -> Any:
    """Literals, ``dict(...)`` and dotted names."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"longer than the limit of {MAX_LENGTH:,} characters")
    try:
        return _value(ast.parse(text.replace("\xa0", " ").strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, TypeError) as error:
        raise ValueError(f"cannot read {text[:200]!r}: {getattr(error, 'msg', error)}") from error


def parse_argument(text: str) -> Any:
    """A command-line value. What is not a literal, such as ``lin_3e-4`` or ``ALE/Pong-v5``, is text."""
    try:
        value = parse(text)
    except ValueError:
        if any(bracket in text for bracket in "([{"):
            raise
        return text
    return str(value) if isinstance(value, Code) else value


def unparse(value: Any) -> str:
    if isinstance(value, dict):
        if all(isinstance(key, str) and key.isidentifier() for key in value):
            return f"dict({', '.join(f'{key}={unparse(item)}' for key, item in value.items())})"
        return f"{{{', '.join(f'{key!r}: {unparse(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(unparse, value))}]"
    if isinstance(value, tuple):
        return f"({''.join(f'{unparse(item)}, ' for item in value)})"
    return str(value) if isinstance(value, Code) else repr(value)


def to_yaml_value(value: Any) -> Any:
    """A mapping that YAML cannot spell, for its names or tuples, becomes a ``"dict(...)"`` string again."""
    return unparse(value) if isinstance(value, dict) and _needs_python(value) else _rebuilt(value, str)


def with_code_loaded(value: Any) -> Any:
    """A copy, with each name imported."""
    return _rebuilt(value, Code.load)


def _rebuilt(value: Any, convert: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rebuilt(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_rebuilt(item, convert) for item in value)
    return convert(value) if isinstance(value, Code) else value


def _needs_python(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_needs_python, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Code | tuple)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(keyword.arg for keyword in node.keywords):
            return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
        case ast.Dict() if all(node.keys):
            return {
                ast.literal_eval(key): _value(item) for key, item in zip(node.keys, node.values, strict=True) if key
            }
        case ast.List():
            return [_value(item) for item in node.elts]
        case ast.Tuple():
            return tuple(_value(item) for item in node.elts)
        case ast.Name() if node.id in _WORDS:
            return _WORDS[node.id]
        case ast.Name() | ast.Attribute() if all(part.isidentifier() for part in ast.unparse(node).split(".")):
            return Code(ast.unparse(node))
        case ast.Constant(value=str() | int() | float() | None):
            return node.value
        case ast.UnaryOp(op=ast.USub()) if isinstance(number := _value(node.operand), int | float):
            return -number
    raise ValueError(f"only literals, dict(...) and dotted names are allowed, got {ast.unparse(node)[:200]!r}")


def name_and_options(call: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The two parts of one checked wrapper or callback."""
    return next(iter(call.items())) if isinstance(call, dict) else (call, {})


def called(call: str | dict[str, Any], *arguments: Any) -> Any:
    """The wrapper, callback or extension that a checked call describes."""
    name, options = name_and_options(call)
    return Code(name).load()(*arguments, **with_code_loaded(options))
