"""Internationalization: the active language, its gettext catalog, and the terms for the study's event.

Render a study's text inside `use_locale`. Every sentence goes through `tr` or `trn`, which fill in these placeholders:

    {event} death, sepsis        {events} deaths, cases of sepsis        {others} survivors, stays without sepsis
    {case} death, case of sepsis                  {Events} and {Others} begin with a capital
    {o} is for Portuguese: the ending, "o" or "a", that agrees with {events}
"""

import gettext
import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from babel import Locale

from icu_fairness.types.event import DEATH, Event
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import Language

CATALOG_DIRECTORY = Path(__file__).with_name("translations")
_TRANSLATED_EVENTS = (translatable("readmission"), translatable("sepsis"))


@dataclass(frozen=True)
class _LocaleContext:
    locale: Locale
    translations: gettext.NullTranslations
    event_terms: dict[str, str]


_active_locale_key: ContextVar[tuple[Event, Language]] = ContextVar("locale_key", default=(DEATH, "en"))


@contextmanager
def use_locale(event: Event, language: Language = "en") -> Iterator[None]:
    """Set the `event` and `language` that `tr`, `trn` and the formatting functions use in the current context."""
    token = _active_locale_key.set((event, language))
    try:
        yield
    finally:
        _active_locale_key.reset(token)


def tr(text: str, /, **parameters: object) -> str:
    """Translate `text` into the active language, and fill in the event terms and `parameters`.

    The values of `parameters` are neither translated nor parsed for placeholders.
    """
    context = _build_locale_context(*_active_locale_key.get())
    return context.translations.gettext(text).format(**context.event_terms, **parameters)


def trn(singular: str, plural: str, number: int, /, **parameters: object) -> str:
    """Like `tr`, but select `singular` or `plural` by `number`, with the language's plural rule."""
    context = _build_locale_context(*_active_locale_key.get())
    return context.translations.ngettext(singular, plural, number).format(**context.event_terms, **parameters)


def get_locale() -> Locale:
    return _build_locale_context(*_active_locale_key.get()).locale


def capitalize_first_letter(text: str) -> str:
    """Unlike `str.capitalize`, keep the case of the other letters."""
    return text[:1].upper() + text[1:]


@cache
def _build_locale_context(event: Event, language: Language) -> _LocaleContext:
    translations = _load_translations(language)
    event_terms = _build_event_terms(event, translations, language)
    return _LocaleContext(Locale.parse(language, sep="-"), translations, event_terms)


@cache
def _load_translations(language: Language) -> gettext.NullTranslations:
    """Compile the .po catalog of `language` in memory, so that there is no .mo file that could be stale."""
    if language == "en":
        return gettext.NullTranslations()
    from babel.messages.mofile import write_mo  # imported lazily: an English report needs neither
    from babel.messages.pofile import read_po

    mo_buffer = io.BytesIO()
    with (CATALOG_DIRECTORY / f"{language.replace('-', '_')}.po").open("rb") as catalog_file:
        write_mo(mo_buffer, read_po(catalog_file))
    return gettext.GNUTranslations(io.BytesIO(mo_buffer.getvalue()))


def _build_event_terms(event: Event, translations: gettext.NullTranslations, language: Language) -> dict[str, str]:
    """Return the value of each placeholder in the module's docstring. The study's own terms take precedence."""
    name = translations.gettext(event.name.lower()) if event.name.lower() in _TRANSLATED_EVENTS else event.name
    if event.is_death:
        name = case = translations.gettext("death")
        events, others = translations.gettext("deaths"), translations.gettext("survivors")
    else:
        case = translations.gettext("case of {event}").format(event=name)
        events = translations.gettext("cases of {event}").format(event=name)
        others = translations.gettext("stays without {event}").format(event=name)
    if language == "en" and name.endswith("ion") and " of " not in name:  # such nouns have a regular plural
        case, events = name, f"{name}s"
    is_feminine = False
    if language == "pt-BR" and name.endswith("ção") and " " not in name:
        case, events, is_feminine = name, f"{name.removesuffix('ão')}ões", True
    if event.plural:
        case, events, is_feminine = name, event.plural, event.feminine
    others = event.others or others
    terms = {"event": name, "case": case, "events": events, "others": others}
    gender_suffix = "a" if is_feminine else "o"
    terms |= {"Events": capitalize_first_letter(events), "Others": capitalize_first_letter(others)}
    return terms | {"o": gender_suffix}
