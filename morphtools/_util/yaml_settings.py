"""Reads a YAML file of settings as people write it."""

import pathlib
import re
from typing import Annotated, Any, TypeVar

import pydantic
import yaml

from morphtools._util import amounts, files, size_limits
from morphtools._util.files import Location
from morphtools.errors import MorphtoolsError, sentence, suggestion

Schema = TypeVar("Schema", bound=pydantic.BaseModel)
Count = Annotated[int, pydantic.Field(ge=1), pydantic.BeforeValidator(amounts.number)]


class _Loader(yaml.BaseLoader):
    """Builds only text, lists and dicts. The schema decides what is a number, not YAML 1.1."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node)).lower().replace("-", "_")
            if key in mapping:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key!r} is repeated. Keep one of them",
                    problem_mark=key_node.start_mark,
                )
            is_plain = isinstance(value_node, yaml.ScalarNode) and value_node.style is None
            is_null = is_plain and value_node.value.lower() in ("", "~", "null")
            mapping[key] = None if is_null else self.construct_object(value_node, deep=True)
        return mapping


def read_settings(path: Location) -> dict[str, Any]:
    """Returns the file's keys in lower case, with their values. Keys with no value are left out."""
    try:
        text = _read_text(path)
        _check_extent(text, path)
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[index : index + 1])
        raise MorphtoolsError(
            f"{path}, line {index + 1}: {error.problem}. The line reads: {line[:80]!r}"
        ) from error
    except yaml.YAMLError as error:
        raise MorphtoolsError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    if not isinstance(content, dict):
        raise MorphtoolsError(f"{path} must hold lines of the form `key: value`, and has none.")
    return {key: value for key, value in content.items() if value is not None}


def _check_extent(text: str, path: Location) -> None:
    """Refuses too many values or levels, with each alias counted as what it stands for."""
    values, anchored = 0, {}
    # For each open list or mapping: its anchor, the values before it, and the levels within it.
    opened: list[list[Any]] = [[None, 0, 0]]
    for event in yaml.parse(text, _Loader):
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, values, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, within = opened.pop()
            levels = within + 1
            anchored[anchor] = values - before, levels
        elif isinstance(event, yaml.AliasEvent):
            count, levels = anchored.get(event.anchor, (1, 0))
            values += count
        values += 1
        opened[-1][2] = max(opened[-1][2], levels)
        if len(opened) - 1 + levels > size_limits.SETTINGS_DEPTH:
            raise MorphtoolsError(f"{path} is nested more than {size_limits.SETTINGS_DEPTH} deep.")
        if values > size_limits.SETTINGS_VALUES:
            raise MorphtoolsError(f"{path} holds more than {size_limits.SETTINGS_VALUES:,} values.")


def validate(schema: type[Schema], settings: dict[str, Any], path: Location, what: str) -> Schema:
    """Checks the settings of the file `path`, and raises an error that lists every wrong key."""
    folder = path.parent if isinstance(path, pathlib.Path) else path.rpartition("/")[0]
    try:
        return schema.model_validate(settings, context={"folder": folder})
    except pydantic.ValidationError as error:
        problems = "".join(f"\n  {_describe(problem, schema)}" for problem in error.errors())
        raise MorphtoolsError(f"{path} is not a valid {what}:{problems}") from error


def _describe(problem: Any, schema: type[pydantic.BaseModel]) -> str:
    key = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        return f"{key}: unknown key. {suggestion(key, schema.model_fields)}"
    if problem["type"] == "literal_error":
        choices = re.findall("'(.*?)'", problem["ctx"]["expected"])
        return f"{key}: found {problem['input']!r}. {suggestion(problem['input'], choices)}"
    if problem["type"] == "missing":
        return f"{key}: this key is required."
    if problem["type"] == "value_error":
        return f"{key}: {sentence(problem['ctx']['error'])}"
    return f"{key}: {problem['msg']}, found {problem['input']!r}."


def keyword(value: Any) -> Any:
    """Reads a word in any letter case."""
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: Any) -> Any:
    """Reads a single item as a list of one."""
    return [value] if isinstance(value, str) else value


def _read_text(path: Location) -> str:
    data = files.read_bytes(path, size_limits.SETTINGS_BYTES)
    text = yaml.reader.Reader(data).prefix(len(data)).strip("\ufeff\0")
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    return re.sub(r"(?m)(^|:)[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)
