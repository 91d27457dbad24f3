"""Project a study onto the keys that one stage may read, which are also the keys in its cache key."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from icu_fairness.study.schema import Study

_PYDANTIC_WILDCARD = "__all__"  # pydantic's include key for every item of a mapping


@dataclass(frozen=True)
class ConfigProjection:
    """Keys of study.toml, such as "tolerances", "audit.seed" or "groups.*.column"."""

    keys: tuple[str, ...]

    def __add__(self, other: "ConfigProjection") -> "ConfigProjection":
        return ConfigProjection(self.keys + other.keys)

    def dump_settings(self, study: Study) -> dict[str, Any]:
        """Return the values of `keys` as nested JSON."""
        return study.model_dump(mode="json", include=self._build_include_tree())

    def project_config(self, study: Study) -> Study:
        """Return a copy of `study` that has only `keys`. Reading any other key raises AttributeError.

        A stage's cache key covers only its projection. If the stage could read another key, an edit of that key would
        leave a stale artifact in use.
        """
        return _project_value(study, self._build_include_tree())

    def _build_include_tree(self) -> dict[str, Any]:
        """Convert the dotted `keys` to the nested form of pydantic's `include` argument."""
        tree: dict[str, Any] = {}
        # Process longer keys first, so that a whole section overwrites the keys inside it.
        for key in sorted(self.keys, key=len, reverse=True):
            *sections, leaf_key = key.replace("*", _PYDANTIC_WILDCARD).split(".")
            branch = tree
            for section in sections:
                branch = branch.setdefault(section, {})
            branch[leaf_key] = True
        return tree


def create_projection(*keys: str) -> ConfigProjection:
    return ConfigProjection(keys)


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested `settings` to dotted keys, such as "tolerances.recall_gap"."""
    flattened: dict[str, Any] = {}
    for name, value in settings.items():
        flattened |= (
            flatten_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
        )
    return flattened


def find_changed_keys(current: dict[str, Any], previous: dict[str, Any]) -> list[str]:
    return [name for name in current | previous if current.get(name) != previous.get(name)]


def find_edited_keys(current: dict[str, str], previous: dict[str, str]) -> list[str]:
    """Compare two audits' `study_keys`. A key that an upgrade added is an edit only if it differs from its default."""
    sections = {
        name: field.default for name, field in Study.model_fields.items() if isinstance(field.default, BaseModel)
    }
    defaults = flatten_settings({name: section.model_dump(mode="json") for name, section in sections.items()})
    defaults |= {key: True for key in current if key.startswith("groups.") and key.endswith(".allow_as_input")}
    added_keys = {key: json.dumps(value) for key, value in defaults.items() if key in current and key not in previous}
    return find_changed_keys(current, previous | added_keys)


def _project_value(value: Any, tree: Any) -> Any:
    if tree is True or value is None:
        return value
    if not isinstance(value, BaseModel):
        return {name: _project_value(section, tree[_PYDANTIC_WILDCARD]) for name, section in value.items()}
    projected = value.model_copy(
        update={name: _project_value(getattr(value, name), branch) for name, branch in tree.items()}
    )
    for name in type(value).model_fields.keys() - tree.keys():
        del vars(projected)[name]
    return projected
