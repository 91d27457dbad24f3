"""Load and validate study.toml, and convert validation errors to messages that name the key and the fix."""

import tomllib
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from icu_fairness.errors import InputError, format_spelling_hint
from icu_fairness.study.config_source import format_section, prefix_file_name
from icu_fairness.study.schema import DEATH_KEY_ALIASES, Study

TODO_PLACEHOLDER = "TODO"  # what `init` writes for a value that it cannot infer


def load_study(study_directory: Path) -> Study:
    """Load `study_directory`/study.toml. Raises InputError if it is missing, invalid, or still has placeholders."""
    path = study_directory / "study.toml"
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a study directory, or draft one with `icu-fairness init`.")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("study.toml is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"study.toml is not valid TOML: {error}.") from None
    if placeholder_errors := list(_iter_placeholder_errors(settings, [])):
        cohort = settings.get("cohort")
        if isinstance(cohort, dict) and cohort.get("features") == [] and "scores" not in settings:
            placeholder_errors.append(
                "study.toml: no feature is chosen under [cohort]. Remove the # from those to use or, to audit a risk "
                "that the hospital already computes, declare it under [scores]."
            )
        raise InputError("\n".join(placeholder_errors))
    return parse_study(settings)


def parse_study(settings: dict[str, typing.Any]) -> Study:
    """Validate `settings`. Raises InputError with one line per invalid key."""
    try:
        return Study.model_validate(settings)
    except ValidationError as error:
        messages = [prefix_file_name(_format_validation_error(details)) for details in error.errors()]
        raise InputError("\n".join(messages)) from None


def _iter_placeholder_errors(section: dict[str, typing.Any], path: list[str]) -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _iter_placeholder_errors(value, [*path, key])
        elif value == TODO_PLACEHOLDER or (isinstance(value, list) and TODO_PLACEHOLDER in value):
            dotted_key = ".".join([*path, key])
            yield f"study.toml: {dotted_key} is still {TODO_PLACEHOLDER}. Fill it in, as the comment above it says."


def _format_validation_error(error_details: ErrorDetails) -> str:
    path = [part for part in error_details["loc"] if isinstance(part, str) and part != "[key]"]
    location = format_section(".".join(path[:-1])) if len(path) > 1 else " at the top"
    if error_details["type"] == "extra_forbidden":
        keys = _list_section_keys(path[:-1])
        hint = format_spelling_hint(path[-1], keys) or f" The keys there are: {', '.join(keys)}."
        return f'"{path[-1]}"{location} is not a key.{hint}'
    if error_details["type"] == "missing":
        alias_hint = f' (for death, "{DEATH_KEY_ALIASES[path[-1]]}")' if path[-1] in DEATH_KEY_ALIASES else ""
        return f'"{path[-1]}"{alias_hint} is missing{location}. Add it.'
    if error_details["type"] == "list_type" and path == ["decisions"]:
        return "begin each decision with [[decisions]], in double brackets."
    if error_details["type"].startswith("date_"):
        return f"{'.'.join(path)} is not a date. Write it as year, month and day, as in 2027-01-15."
    message = error_details["msg"].removeprefix("Value error, ")
    message += "" if message.endswith((".", "?")) else "."
    return f"{'.'.join(path)}: {message}" if path else message


def _list_section_keys(path: list[str]) -> list[str]:
    """List the valid keys of the section at `path`, including their aliases."""
    section: typing.Any = Study
    for part in path:
        if typing.get_origin(section) is dict:
            section = typing.get_args(section)[1]
        else:
            section = section.model_fields[part].annotation
    # An optional section is a union of its model and None.
    models = [
        annotation for annotation in (section, *typing.get_args(section)) if isinstance(annotation, type(BaseModel))
    ]
    keys = list(models[0].model_fields)
    return keys + [DEATH_KEY_ALIASES[key] for key in keys if key in DEATH_KEY_ALIASES]
