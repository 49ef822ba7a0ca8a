"""A command's flags from a TOML file. Those on the command line win."""

import difflib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TRAINING = "train-tagger", "train-segmenter", "train-language-model", "train-recommender"
COMMANDS = *_TRAINING, "predict", "evaluate", "doctor", "score-text"
_PAIRS = "conf", "option"


def apply(context: typer.Context, path: str | None) -> None:
    """Make the file's values the flags' defaults. NAME=VALUE flags, such as `--conf`, are merged later by `pairs`."""
    if path is None:
        return
    flags = {flag.name: flag for flag in context.command.params if flag.name and flag.name != "config"}
    context.default_map = {}
    for key, value in _entries(path, context.command.name or "").items():
        if (name := key.lower().replace("-", "_")) == "spark":
            name, value = "conf", {"spark": value}
        if name not in flags:
            near = difflib.get_close_matches(name, flags, 1)
            advice = f"perhaps {near[0]}" if near else f"expected some of {', '.join(flags)}"
            raise ValueError(f"--config: {path} has {key!r}, which this command lacks; {advice.replace('_', '-')}")
        if name in _PAIRS:
            context.meta.setdefault(name, []).extend(_flattened(value, "", json.dumps if name == "option" else _text))
        elif getattr(flags[name], "multiple", False):
            context.default_map[name] = list(map(_text, value if isinstance(value, list) else [value]))
        elif isinstance(value, dict) or (isinstance(value, list) and name not in ("classes", "columns")):
            raise ValueError(f"--config: {key} in {path} is {value!r:.60}, expected one value")
        else:
            context.default_map[name] = _text(value)


def pairs(context: typer.Context, name: str) -> list[str]:
    """The NAME=VALUE entries of a flag: the file's, then the command line's, which override them key by key."""
    return [*context.meta.get(name, ()), *(context.params[name] or ())]


def _entries(path: str, command: str) -> dict[str, Any]:
    """The top-level keys, and those in the command's section."""
    try:
        entries = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise OSError(f"--config: cannot read {path} ({error.strerror}); check the path") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f'--config: {path} is not TOML in UTF-8 ({error}); write lines such as out = "a"') from None
    sections = {key: key.replace("_", "-") for key, value in entries.items() if isinstance(value, dict)}
    sections = {key: name for key, name in sections.items() if name in COMMANDS}
    section: dict[str, Any] = next((entries[key] for key, name in sections.items() if name == command), {})
    if isinstance(section.get("spark"), dict):
        raise ValueError(f"--config: {path} has Spark's settings under [{command}]; put them under [spark]")
    return {key: value for key, value in entries.items() if key not in sections} | section


def _flattened(value: object, name: str, to_text: Callable[[object], str]) -> list[str]:
    """Nested TOML keys as dotted NAME=VALUE entries."""
    if isinstance(value, dict):
        inner = ((key if key.startswith("spark.") or not name else f"{name}.{key}", v) for key, v in value.items())
        return [pair for key, item in inner for pair in _flattened(item, key, to_text)]
    return [f"{name}={to_text(value)}"] if name else list(map(_text, value if isinstance(value, list) else [value]))


def _text(value: object) -> str:
    """The value as it would be typed, so that it is checked like a flag. Otherwise 2.5 epochs would become 2."""
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
