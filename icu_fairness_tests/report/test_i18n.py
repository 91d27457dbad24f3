"""The translation catalog, and reports for any event in either language."""

import ast
import re
import string
import tomllib

import pytest
from babel.messages.extract import DEFAULT_KEYWORDS, extract_from_file
from babel.messages.pofile import read_po
from babel.util import pathmatch
from lxml import etree, html

from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.report.i18n import CATALOG_DIRECTORY, tr, trn, use_locale
from icu_fairness.report.model_card import render_model_card
from icu_fairness.report.page import render_page
from icu_fairness.types.event import DEATH, Event
from icu_fairness.types.messages import Code
from icu_fairness_support.dagster_status import get_asset_metadata, get_latest_check
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.reports import add_score_bias, audit_stays, get_element_text
from icu_fairness_support.studies import StudyDirectory, generate_stays, invoke_cli

DEATH_PATTERN = r"(?i)death|\bdead\b|\bdie[ds]?\b|dying|surviv|mortal|fatal|óbito|morte|sobreviv"
EVENT_PLACEHOLDERS = {"event", "case", "events", "Events", "others", "Others", "o"}
TRANSLATION_KEYWORDS = {"tr": None, "trn": (1, 2), "translatable": None}
EXTRACTION_KEYWORDS = DEFAULT_KEYWORDS | TRANSLATION_KEYWORDS


@pytest.fixture(scope="module")
def catalog():
    with (CATALOG_DIRECTORY / "pt_BR.po").open("rb") as file:
        return [entry for entry in read_po(file) if entry.id]


def to_tuple(texts):
    """Normalize a catalog string, or the forms of a plural one, to a tuple."""
    return (texts,) if isinstance(texts, str) else tuple(texts)


def find_translated_files(pattern):
    """Return the files that match Babel's `pattern` and call an extraction keyword. Parsing the others is slow."""
    call_pattern = re.compile(rf"\b({'|'.join(EXTRACTION_KEYWORDS)})\(")
    return [
        path
        for path in (REPOSITORY_ROOT / "icu_fairness").rglob("*.*")
        if pathmatch(pattern, path.relative_to(REPOSITORY_ROOT).as_posix()) and call_pattern.search(path.read_text())
    ]


def extract_source_messages():
    """Return the message IDs that `make translations` extracts."""
    mappings = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["tool"]["babel"]["mappings"]
    return {
        to_tuple(texts)
        for mapping in mappings
        for path in find_translated_files(mapping["pattern"])
        for _, texts, _, _ in extract_from_file(
            mapping["method"], path, EXTRACTION_KEYWORDS, options={"silent": "false"}
        )
    }


def get_placeholders(text):
    return {name for _, name, _, _ in string.Formatter().parse(text) if name}


def test_catalog_has_exactly_the_source_messages(catalog):
    assert {to_tuple(entry.id) for entry in catalog} == extract_source_messages(), "Run `make translations`."


def test_every_catalog_entry_is_translated(catalog):
    for entry in catalog:
        assert not entry.fuzzy, entry.id
        assert len(to_tuple(entry.string)) == len(to_tuple(entry.id)), entry.id
        assert all(to_tuple(entry.string)), entry.id


def test_translations_have_same_placeholders_as_source(catalog):
    for entry in catalog:
        for source, translation in zip(to_tuple(entry.id), to_tuple(entry.string), strict=True):
            assert get_placeholders(source) - EVENT_PLACEHOLDERS == get_placeholders(translation) - EVENT_PLACEHOLDERS


def test_no_message_escapes_extraction_through_f_string(catalog):
    message_ids = {text for entry in catalog for text in to_tuple(entry.id)}
    for path in find_translated_files("icu_fairness/**.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in TRANSLATION_KEYWORDS:
                argument = node.args[0]
                assert not isinstance(argument, ast.JoinedStr), path
                assert not isinstance(argument, ast.Constant) or argument.value in message_ids, argument.value


def test_catalog_mentions_death_only_in_death_specific_entries(catalog):
    message_ids = [
        to_tuple(entry.id)[0]
        for entry in catalog
        if re.search(DEATH_PATTERN, " ".join(to_tuple(entry.id) + to_tuple(entry.string)))
    ]
    assert message_ids[:3] == ["death", "deaths", "survivors"]
    # This warning is raised only if the event is death.
    assert [text[:30] for text in message_ids[3:]] == ["Some patients have a stay that"]


@pytest.mark.parametrize(
    ("event", "language", "expected"),
    [
        (DEATH, "en", "Deaths caught; 1 more death; The group has no survivors."),
        (
            Event(name="readmission"),
            "en",
            "Readmissions caught; 1 more readmission; The group has no stays without readmission.",
        ),
        (Event(name="AKI"), "en", "Cases of AKI caught; 1 more case of AKI; The group has no stays without AKI."),
        (
            Event(name="fall", plural="falls", others="safe stays"),
            "en",
            "Falls caught; 1 more fall; The group has no safe stays.",
        ),
        (DEATH, "pt-BR", "Óbitos detectados; 1 óbito a mais; O grupo não tem sobreviventes."),
        (
            Event(name="sepsis"),
            "pt-BR",
            "Casos de sepse detectados; 1 caso de sepse a mais; O grupo não tem pacientes sem sepse.",
        ),
        (
            Event(name="readmission"),
            "pt-BR",
            "Reinternações detectadas; 1 reinternação a mais; O grupo não tem pacientes sem reinternação.",
        ),
        (
            Event(name="queda", plural="quedas", feminine=True),
            "pt-BR",
            "Quedas detectadas; 1 queda a mais; O grupo não tem pacientes sem queda.",
        ),
    ],
)
def test_event_terms_fill_placeholders(event, language, expected):
    with use_locale(event, language):
        singular_text = trn("{count} more {case}", "{count} more {events}", 1, count=1)
        assert "; ".join([tr("{Events} caught"), singular_text, tr("The group has no {others}.")]) == expected


@pytest.fixture(scope="module")
def readmission_rows():
    rows = add_score_bias(generate_stays(8000))
    outcome = rows["outcome"].map({"death": "<30"}).fillna(rows["ward"].map({"north": ">30"})).fillna("NO")
    return rows.assign(outcome=outcome)


def create_readmission_study(path, rows):
    study_directory = StudyDirectory(path)
    study_directory.write_extract("2024-01", rows)
    return study_directory.update_settings(
        cohort={"event": "readmission", "positive": ["<30"], "negative": ["*"], "date": "day"},
        scores={"vendor": {"column": "risk", "threshold": 0.2}},
        audit={"model": "vendor", "methods": ["undersampling", "reweighing", "group_recalibration"]},
    )


@pytest.fixture(scope="module")
def readmission_outputs(readmission_rows, tmp_path_factory):
    """The text of an audited readmission study, by command, report file or Dagster metadata key."""
    study_directory = create_readmission_study(tmp_path_factory.mktemp("readmission"), readmission_rows)
    outputs = {command: invoke_cli(command, study_directory.path).output for command in ("check", "audit", "history")}
    for name in ("latest.html", "index.html", "model-card.xml", "latest-methods.csv"):
        outputs[name] = (study_directory.workspace.reports_directory / name).read_text()
    with open_instance(study_directory.workspace) as instance:
        outputs |= {name: str(get_asset_metadata(instance, "report")[name].value) for name in ("headline", "table")}
        outputs["key"] = get_latest_check(instance, "metrics", "recall_gap").evaluation.metadata["key"].value
    return outputs


@pytest.mark.slow
def test_readmission_outputs_never_mention_death(readmission_outputs):
    assert [name for name, text in readmission_outputs.items() if re.search(DEATH_PATTERN, text)] == []


@pytest.mark.slow
def test_readmission_outputs_name_the_event(readmission_outputs):
    for name in ("check", "audit", "history", "latest.html", "model-card.xml"):
        assert "eadmissions" in readmission_outputs[name], name
    assert "readmissions" in readmission_outputs["key"]


@pytest.mark.slow
def test_readmission_page_has_rounded_event_count(readmission_outputs, readmission_rows):
    event_count = (readmission_rows["outcome"] == "<30").sum()
    assert f"Readmissions: {5 * round(event_count / 5):,}." in readmission_outputs["latest.html"]


@pytest.mark.slow
def test_readmission_error_never_mentions_death(readmission_rows, tmp_path):
    create_readmission_study(tmp_path, readmission_rows).update_settings(cohort={"positive": ["soon"]})
    output = invoke_cli("audit", tmp_path).output
    assert "no stay with readmission" in output
    assert not re.search(DEATH_PATTERN, output)


@pytest.fixture
def mixed_outcome_rows():
    return generate_stays(600).assign(outcome=["<30", "NO", ">30", "", "Pending", None] * 100)


def test_negative_wildcard_matches_every_nonempty_outcome(mixed_outcome_rows):
    settings = {"event": "readmission", "positive": "<30", "negative": "*", "patient": "patient", "date": "day"}
    result = audit_stays(mixed_outcome_rows, **settings).result
    assert (result.cohort.stays, result.cohort.deaths, result.cohort.pending) == (400, 100, 200)
    assert [note.code for note in result.notes_codes] == [Code.OUTCOMES_OVERDUE, Code.PLACEHOLDER_OUTCOME]


def test_placeholder_outcome_listed_as_negative_gives_no_warning(mixed_outcome_rows):
    result = audit_stays(mixed_outcome_rows, positive="<30", negative=["*", "pending"]).result
    assert [note.code for note in result.notes_codes] == [Code.OUTCOMES_OVERDUE]


@pytest.fixture(scope="module", params=["demo", "mitigated", "undecided"])
def portuguese_result(request):
    if request.param == "demo":
        _, audit = request.getfixturevalue("audited_demo")
    elif request.param == "mitigated":
        rows = add_score_bias(generate_stays(9000))
        audit = audit_stays(rows, methods=["group_recalibration"], event="sepsis", date="day")
    else:
        audit = audit_stays(generate_stays(500).assign(one="a"), ["sex", "one"], ["group_thresholds"], date="day")
    return audit.result.model_copy(update={"study": audit.result.study.model_copy(update={"language": "pt-BR"})})


@pytest.fixture(scope="module")
def portuguese_page(portuguese_result):
    """The parsed page, without its <code> elements, which hold library names and study.toml's method names."""
    page = html.fromstring(render_page(portuguese_result))
    etree.strip_elements(page, "code", with_tail=False)
    return page


def split_words(texts):
    return set(re.findall(r"\b[^\W\d]{2,}\b", " ".join(texts).lower()))


def list_user_supplied_texts(result):
    """Return the texts that come from study.toml or the extracts, and so are not translated."""
    study = result.study
    return [
        *(study.name, study.purpose or "", *study.features, "risk"),
        *(table.table for table in result.flow.tables),
        *(f"{group.attribute} {group.group}" for group in result.population if group.group not in ("all", "unknown")),
        *(f"{model.name} {model.description_code.parameters['column']}" for model in result.models if not model.label),
        *(subgroup.where for subgroup in result.subgroups),
    ]


def test_portuguese_page_declares_its_language(portuguese_page):
    assert portuguese_page.get("lang") == "pt-BR"


def test_portuguese_page_and_card_have_no_untranslated_words(portuguese_result, portuguese_page, catalog):
    card = etree.fromstring(render_model_card(portuguese_result).encode())
    etree.strip_elements(card, "{*}ValueJson", "{*}Bibliography")
    report_texts = [get_element_text(portuguese_page), *portuguese_page.xpath("//@aria-label"), *card.itertext()]
    translations = [
        re.sub(r"\{\w+\}", " ", text.replace("{o}", "o")) for entry in catalog for text in to_tuple(entry.string)
    ]
    allowed_words = split_words([*translations, *list_user_supplied_texts(portuguese_result)])
    assert split_words(report_texts) - allowed_words == set()


def test_portuguese_page_has_no_english_number_or_date_format(portuguese_page):
    """A figure has three decimals only if it is below 1, or ends in 5."""
    assert not re.search(r"\b0\.\d\d\b|\d,\d\d[^\D5]\b(?<!0,\d{3})|\d{4}-\d\d\b", get_element_text(portuguese_page))
