"""Heuristics that infer a column's meaning from its name, in English and in Portuguese."""

import re
import unicodedata
from collections.abc import Callable
from enum import Enum


def to_ascii(text: str) -> str:
    return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()


class NamePattern(Enum):
    """A regular expression over a name's ASCII words, joined by spaces.

    Many alternatives have no word boundary, since exports often concatenate words.
    """

    ID = (
        r"\b(id|key|no|nr|nbr|number|numero|mrn|aih|nhc)\b|num$|prontuario|registro|matricula|atendimento|episod"
        r"|(?<!o)(?<!flu)(?<!ac)(?<!lip)(?<!cov)(?<!val)id$"  # but not "opioid" or "covid"
    )
    CODE = r"\b(cod|codigo|icd|cid|cpt|drg|ward|leito|bed|site|centre|center)\d*\b|code\b"
    CATEGORY_CODE = r"concept|\b(type|tipo|source|cause|causa|reason|motivo|provider|doctor|medico|site|location)\b"
    COUNT = r"\b(count|days|dias|times|vezes|qtde?|quantidade)\b"
    NUMBER_OF = r"^(number|numero|num|nr|no|n|total) \w"
    STAY = r"stay|admis|adm\b|encounter|visit|episod|surgery|\bcase|interna|ingreso|cirurgia|atendimento|\baih\b"
    PATIENT = (
        r"(?<!in)(?<!out)patient|subject|person|paciente|prontuario|matricula|(?<!li)(?<!ra)pid$"
        r"|\b(mrn|cpf|cns|nhs|nhc|ssn)\b"
    )
    PERSONAL = (
        r"name\b|\bnome\b|nombre|address|endereco|phone|telefone|mail|postcode|\b(zip|cep|cpf|cns|nhs|ssn|rg|dni)\b"
    )
    BIRTH = r"birth|\bdob\b|nasc"
    FREE_TEXT = r"\bnotes?\b|comment|\bobs|text|evolucao"
    DATE = r"date|\b(fecha|data|dt|dia|day|on|at)\b"
    SEX = r"\b(sexo?|gender|genero)\b"
    AGE = r"\b(age|idade|edad|faixa|etaria)\b"
    UNIT = r"\b(tp|tipo|cod|code|units?|unidade)\b"
    ETHNICITY = r"ethnic|\b(race|raca|cor|etnia)\b"
    DEATH = r"death|dead|died|deceased|expire|mortal|surviv|obito|morte|fall?ec|exitus|\bdod\b"
    READMISSION = r"readmi|reinterna|reingres"
    DISPOSITION = (
        r"outcome|dis(charge|position).*status|disposition|vital ?status|^status$|desfecho|(motivo|tipo).*(alta|saida)"
        r"|alive"
    )
    POST_OUTCOME = r"disch|length.*stay|los\b|actual|follow|\b(alta|saida)\b|permanencia"
    SURVIVAL = r"surviv|sobrevi"
    RISK = r"risk|risco|predict|prob|expected|previst"
    REDCAP_REPEAT = r"repeat (instance|instrument)$"
    REDCAP_EVENT = r"event name$"

    def matches_name(self, column: str) -> bool:
        return re.search(self.value, " ".join(_tokenize_name(column))) is not None

    def matches_entire_name(self, column: str) -> bool:
        """Return whether every word matches or is a stop word: true of "patient's sex", but not of "surgeon's sex"."""
        return self.matches_name(column) and all(
            self.matches_name(word) or word in _STOP_WORDS for word in _tokenize_name(column)
        )


def is_identifier_name(column: str, is_entity_word: Callable[[str], bool]) -> bool:
    """Return whether every word is an identifier word, a stop word or the entity: not so for "patient_room_no"."""
    return all(
        word in _IDENTIFIER_WORDS or word in _STOP_WORDS or is_entity_word(word) for word in _tokenize_name(column)
    )


def is_outcome_name(column: str) -> bool:
    return any(
        pattern.matches_name(column)
        for pattern in (NamePattern.DEATH, NamePattern.DISPOSITION, NamePattern.READMISSION)
    )


def is_post_outcome_name(column: str) -> bool:
    return NamePattern.POST_OUTCOME.matches_name(column) or is_outcome_name(column)


def _tokenize_name(column: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", to_ascii(column))


_STOP_WORDS = {
    "patient", "pt", "s", "in", "at", "years", "yrs", "admission", "birth", "code",
    "paciente", "pac", "do", "em", "na", "anos", "admissao", "internacao", "cd", "tp", "group", "band", "range",
}  # fmt: skip
_IDENTIFIER_WORDS = {"id", "key", "n", "no", "nr", "nbr", "num", "number", "numero", "cod", "codigo", "de", "unique"}
_SEX_LABELS = {
    "female": {"f", "female", "woman", "fem", "feminino", "mulher"},
    "male": {"m", "male", "man", "masc", "masculino", "homem", "h"},
}


def classify_sex_labels(labels: list[str]) -> dict[str, list[str]] | None:
    """Map "female" and "male" to their `labels`. Return None if that is ambiguous, as with "1" and "2"."""
    if {"m", "h"} <= set(labels):  # mulher and homem
        return None if "f" in labels else {"female": ["m"], "male": ["h"]}
    labels_by_sex = {sex: [label for label in labels if label in spellings] for sex, spellings in _SEX_LABELS.items()}
    return labels_by_sex if all(labels_by_sex.values()) else None
