"""Typed settings from YAML files and `--set key=value`, with errors in the user's terms."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from reelcache.features.common.documents import read_bytes
from reelcache.features.common.errors import UsageError, unknown

_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})?(\.[0-9]*([eE][-+][0-9]+)?)?")


class Settings(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str) -> Self:
        """Validate `values`. `owner` names the stage, model or file in messages."""
        for key in values:
            if key not in cls.model_fields:
                raise unknown(f"{owner} setting", str(key), cls.model_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            where = ".".join(str(step) for step in problem["loc"])
            if not where:
                raise UsageError(f"{owner}: {reason}") from None
            given = "" if problem["type"] == "missing" else f"={problem['input']!r}"
            raise UsageError(f"{owner} setting {where}{given}: {reason}.") from None


def parse_assignments(assignments: Iterable[str], option: str = "--set") -> dict[str, Any]:
    """Read `key=value` words. Except for lists and null, `Settings` converts the values."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (word.strip() for word in assignment.partition("="))
        if not (key and equals):
            raise UsageError(f"{option} takes key=value, not {assignment!r}.")
        structured = option == "--set" and (text == "null" or text.startswith(("[", "{")))
        values[key] = _load(text, f"{option} {key}") if structured else text
    return values


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping."""
    document = _load(read_bytes(path), str(path))
    if not isinstance(document, dict):
        raise UsageError(f"{path} must hold `key: value` lines at its top level.")
    return document


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML keeps the last of two equal keys, which would silently drop a setting."""
        seen: set[str] = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(
                    f"line {key.start_mark.line + 1} repeats the key {key.value!r}"
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """YAML 1.1 would make a date of 2024-01-31, and other numbers of 2024_01, 010 and 1:30."""
        tag = super().resolve(kind, value, implicit)
        is_converted = tag.endswith((":int", ":float", ":timestamp"))
        return self.DEFAULT_SCALAR_TAG if is_converted and not _NUMBER.fullmatch(value) else tag


def _load(document: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(document, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        # A wrong explicit tag, as in `!!int x`, raises whatever its constructor does.
        raise UsageError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None
