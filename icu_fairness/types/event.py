"""The outcome event that the audited model predicts, as the study names it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

_DEATH_SYNONYMS = ("death", "mortality", "óbito", "morte", "mortalidade")


class Event(BaseModel):
    """The words for the outcome. Fields and metrics that are named after death count this event, whatever it is."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, use_attribute_docstrings=True)

    name: str = Field(min_length=1, max_length=60)
    plural: str | None = Field(default=None, min_length=1, max_length=60)
    others: str | None = Field(default=None, min_length=1, max_length=60)
    """The stays without the event, as "survivors" are for death."""
    feminine: bool = False
    """The grammatical gender of `plural`, in a language that has one."""

    @model_validator(mode="before")
    @classmethod
    def _expand_name_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def is_death(self) -> bool:
        return self.name.lower() in _DEATH_SYNONYMS


DEATH = Event(name="death")
