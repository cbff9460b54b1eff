"""Reads a YAML file of settings as people write it."""

import pathlib
from typing import Any

import yaml

from morphtools.errors import MorphtoolsError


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


def read_settings(path: pathlib.Path) -> dict[str, Any]:
    """Returns the file's keys in lower case, with their values. Keys with no value are left out."""
    try:
        # Given bytes, PyYAML follows a byte-order mark to UTF-8 or UTF-16.
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise MorphtoolsError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MorphtoolsError(f"{path}{line}: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise MorphtoolsError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise MorphtoolsError(f"{path} is nested too deeply to be a run config.") from error
    if not isinstance(content, dict):
        raise MorphtoolsError(f"{path} must hold lines of the form `key: value`, and has none.")
    return {key: value for key, value in content.items() if value is not None}
