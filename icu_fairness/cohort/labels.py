"""Convert raw values to normalized labels: outcomes, categorical features, and the groups of an attribute."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import pandas as pd

from icu_fairness.errors import InputError, format_spelling_hint
from icu_fairness.study import (
    OTHER_GROUP,
    UNKNOWN_GROUP,
    Attribute,
    Study,
    normalize_label,
    normalize_name,
    strip_accents,
)
from icu_fairness.study.config_source import format_file_location, format_section
from icu_fairness.types.arrays import BoolArray, IndexArray
from icu_fairness.types.missing_values import LABEL_MISSING_TOKENS
from icu_fairness.types.patient_data import RawValuesByLabel
from icu_fairness.types.reference_group import choose_default_reference

MAX_GROUPS, MAX_SITES = 100, 10_000


def convert_to_labels(cells: pd.Series, to_label: Callable[[str], str] = normalize_label) -> pd.Series:
    """Apply `to_label` to each unique value of `cells`, and return a categorical. A missing value becomes ""."""
    codes, unique_values = pd.factorize(cells)
    value_labels = [*(to_label(str(value)) for value in unique_values), ""]
    code_by_label = {label: code for code, label in enumerate(sorted(set(value_labels)))}
    label_codes = np.array([code_by_label[label] for label in value_labels])
    return _build_categorical(label_codes[codes], list(code_by_label), cells.index)


def _build_categorical(codes: IndexArray, labels: Sequence[str], index: pd.Index) -> pd.Series:
    dtype = pd.CategoricalDtype(pd.Index(labels, dtype="str"))
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype, validate=False), index=index, copy=False)


def normalize_outcome_labels(cells: pd.Series, declared_labels: Sequence[str]) -> pd.Series:
    """Return each cell's label, replaced by the one of `declared_labels` from which it differs only in accents."""
    declared_by_unaccented = {strip_accents(label): label for label in declared_labels}

    def match_declared_label(cell: str) -> str:
        label = normalize_label(cell)
        return label if label in declared_labels else declared_by_unaccented.get(strip_accents(label), label)

    return convert_to_labels(cells, match_declared_label)


def compute_outcome_masks(labels: pd.Series, study: Study) -> tuple[BoolArray, BoolArray]:
    """Return the masks of events and of non-events. A stay in neither is pending, or fails validation."""
    is_event = labels.isin(study.cohort.positive).to_numpy()
    if study.cohort.has_outcome_wildcard:
        return is_event, ~is_event & (labels != "").to_numpy()
    return is_event, labels.isin(study.cohort.negative).to_numpy()


def assign_groups(cells: pd.Series, attribute: Attribute, known_groups: Sequence[str] = ()) -> pd.Series:
    """Return each stay's group, before rare ones are collapsed. The spellings in `known_groups` take precedence."""
    if attribute.bands:
        values = cells.to_numpy(dtype=float, na_value=np.nan)
        band_index = np.where(np.isnan(values), -1, np.digitize(values, attribute.bands))
        names = [*attribute.declared_groups, UNKNOWN_GROUP]
        return pd.Series(pd.Categorical.from_codes(band_index % len(names), names), index=cells.index)
    labels = convert_to_labels(cells)
    observed_labels = list(labels.cat.categories)
    group_by_label = map_labels_to_groups(attribute, observed_labels)
    # Of labels that differ only in accents, the most accented names the group, unless the study declares one.
    spellings = [*sorted(observed_labels, key=lambda label: len(label.encode())), *known_groups]
    group_by_unaccented = {strip_accents(label): label for label in spellings}
    group_by_unaccented |= {strip_accents(label): group for label, group in group_by_label.items()}
    groups = convert_to_labels(
        labels, lambda label: group_by_label.get(label) or group_by_unaccented[strip_accents(label)]
    )
    return _drop_unused_categories(groups)


def _drop_unused_categories(groups: pd.Series) -> pd.Series:
    """Like `cat.remove_unused_categories`, which is slower because it sorts every row. No group may be null."""
    codes, labels = groups.array.codes, groups.array.categories.tolist()
    is_used = np.bincount(codes, minlength=len(labels)) > 0
    return _build_categorical((np.cumsum(is_used) - 1)[codes], list(compress(labels, is_used)), groups.index)


def map_labels_to_groups(attribute: Attribute, observed_labels: list[str]) -> dict[str, str]:
    """Map each label that `attribute` declares to its group, and the other missing-value tokens to UNKNOWN_GROUP.

    `observed_labels` decides whether "-" is a missing-value token.
    """
    missing_tokens = _filter_missing_tokens([*sorted(LABEL_MISSING_TOKENS), *observed_labels])
    return dict.fromkeys(missing_tokens, UNKNOWN_GROUP) | _map_declared_labels(attribute)


def _map_declared_labels(attribute: Attribute) -> dict[str, str]:
    """Map each declared label to its group. The label "all" is quoted, to keep it apart from the whole cohort's row."""
    defaults = {"": UNKNOWN_GROUP, "all": '"all"'} | {normalize_label(group): group for group in attribute.values}
    return defaults | {label: group for group, labels in attribute.values.items() for label in labels}


def _filter_missing_tokens(labels: list[str]) -> list[str]:
    """Return the `labels` that mean a missing value. "-" does not if "+" occurs too, as in a blood group."""
    return [label for label in labels if label in LABEL_MISSING_TOKENS and not (label == "-" and "+" in labels)]


def has_undeclared_missing_tokens(cells: pd.Series, attribute: Attribute) -> bool:
    """Return whether `assign_groups` treats a label as missing that `attribute` does not declare."""
    labels = [normalize_label(cell) for cell in cells.dropna().unique()]
    return bool(set(_filter_missing_tokens(labels)) - set(_map_declared_labels(attribute)))


def collapse_rare_categories(
    groups: pd.Series, patient_index: IndexArray, attribute: Attribute, min_patients: int
) -> pd.Series:
    """Replace each undeclared group of fewer than `min_patients` patients with OTHER_GROUP, and order the groups.

    A rare label may be a patient's name that was typed in the wrong field.
    """
    codes, labels = groups.array.codes, groups.array.categories.tolist()
    pair_codes = np.sort(patient_index * len(labels) + codes)  # (patient, label) as one integer
    unique_pair_codes = pair_codes[np.diff(pair_codes, prepend=-1) != 0]
    patient_counts = np.bincount(unique_pair_codes % len(labels), minlength=len(labels))
    reserved = [*attribute.declared_groups, OTHER_GROUP, UNKNOWN_GROUP]
    undeclared = sorted(set(compress(labels, patient_counts >= max(min_patients, 1))) - set(reserved))
    order = list(dict.fromkeys([*attribute.declared_groups, *undeclared, OTHER_GROUP, UNKNOWN_GROUP]))
    code_by_group = {group: code for code, group in enumerate(order)}
    new_codes = np.array([code_by_group.get(label, code_by_group[OTHER_GROUP]) for label in labels])
    return _drop_unused_categories(_build_categorical(new_codes[codes], order, groups.index))


def check_group_count(groups: pd.Series, name: str, attribute: Attribute) -> None:
    """Raise InputError if the attribute `name` has more than MAX_GROUPS undeclared groups."""
    group_count = len(_list_undeclared_groups(groups, attribute))
    if group_count > MAX_GROUPS:
        raise InputError(
            f"groups.{name} has {group_count:,} groups; the limit is {MAX_GROUPS}. "
            f"Give it bands or values{format_file_location()}, or combine groups in cohort.sql."
        )


def assign_sites(cells: pd.Series, patient_index: IndexArray, min_patients: int) -> tuple[pd.Series, int]:
    """Return each stay's site, as it is usually spelled, and the number of sites. Small ones are pooled like groups."""
    if (value_count := cells.nunique()) > MAX_SITES:
        raise InputError(
            f"cohort.site has {value_count:,} different values; the limit is {MAX_SITES:,}. Set site"
            f"{format_section('cohort')} to the column of the hospital or unit, or combine sites in cohort.sql."
        )
    attribute = Attribute(column=str(cells.name))
    sites = assign_groups(cells, attribute)
    pooled_sites = collapse_rare_categories(sites, patient_index, attribute, min_patients)
    spellings = find_group_spellings(cells, pooled_sites, attribute)
    return pooled_sites.cat.rename_categories(spellings), len(_list_undeclared_groups(sites, attribute))


def _list_undeclared_groups(groups: pd.Series, attribute: Attribute) -> set[str]:
    return set(groups.cat.categories) - {*attribute.declared_groups, OTHER_GROUP, UNKNOWN_GROUP}


def find_group_spellings(cells: pd.Series, groups: pd.Series, attribute: Attribute) -> dict[str, str]:
    """Return the most frequent letter case in `cells` of each undeclared group, where it is not all lower case."""
    if attribute.bands:
        return {}
    undeclared = _list_undeclared_groups(groups, attribute)
    spellings: dict[str, str] = {}
    # Break ties alphabetically, so that the order of the rows does not matter.
    for cell, _ in sorted(cells.value_counts().items(), key=lambda item: (-item[1], str(item[0]))):
        spelling = " ".join(str(cell).split())
        if isinstance(cell, str) and spelling.lower() in undeclared:
            spellings.setdefault(spelling.lower(), spelling)
    return {group: spelling for group, spelling in sorted(spellings.items()) if spelling != group}


def collect_raw_values_by_label(cells: pd.Series, labels: pd.Series) -> RawValuesByLabel:
    """Return the raw values of each label, most frequent first, for exported SQL to match. A missing value is ""."""
    codes, unique_values = pd.factorize(cells, use_na_sentinel=False)
    example_rows = np.empty(len(unique_values), dtype=np.intp)
    example_rows[codes] = np.arange(len(codes))
    texts = ["" if pd.isna(cell) else str(cell).strip(" ") for cell in unique_values]
    values_by_label: RawValuesByLabel = {}
    for _, text, label in sorted(zip(-np.bincount(codes), texts, labels.iloc[example_rows], strict=True)):
        values_by_label.setdefault(label, []).append(text)
    return values_by_label


def resolve_reference_group(groups: pd.Series, y_true: BoolArray, name: str, attribute: Attribute) -> str:
    """Return the group that `attribute.reference` names, or raise InputError if no stay is in it.

    The default is the first declared group, or else the largest, unless that group has very few events.
    """
    observed_groups = list(groups.cat.categories)
    if attribute.reference is None:
        groups_by_size = groups.value_counts(sort=False).sort_values(ascending=False, kind="stable").index
        candidates = [group for group in [*attribute.declared_groups, *groups_by_size] if group in observed_groups]
        preferred = min(candidates, key=lambda group: group in (OTHER_GROUP, UNKNOWN_GROUP))
        event_counts = groups[y_true].value_counts(sort=False).drop([OTHER_GROUP, UNKNOWN_GROUP], errors="ignore")
        return choose_default_reference(preferred, event_counts.to_dict())
    requested = attribute.reference
    if not attribute.bands and requested not in observed_groups:
        requested = assign_groups(pd.Series([requested]), attribute, observed_groups)[0]
    for group in observed_groups:
        if normalize_name(group).replace(" ", "") == normalize_name(requested).replace(" ", ""):
            return group
    raise InputError(
        f'groups.{name}.reference is "{attribute.reference}", but no stay is in that group.'
        f"{format_spelling_hint(attribute.reference, observed_groups)} The groups are: {', '.join(observed_groups)}. "
        f"Fix reference or values{format_file_location()}."
    )
