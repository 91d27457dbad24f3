"""Render message codes as sentences. `_MESSAGE_TEMPLATES` has the text of every `Code`."""

from collections.abc import Callable
from typing import Any, TypeVar

from icu_fairness.report.formatting import (
    format_general_number,
    format_integer,
    format_period,
    format_threshold_value,
    join_truncated,
    join_with_and,
    lower_first_letter,
)
from icu_fairness.report.i18n import tr, trn
from icu_fairness.types.messages import Code, Message, MessageParameter, translatable
from icu_fairness.types.result import ALL, ResultModel, get_text_field_name

ResultModelT = TypeVar("ResultModelT", bound=ResultModel)

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
_MAX_LISTED_ITEMS = 8  # in a `files` or `months` parameter
_MAX_LISTED_SITES = 3


def _render_no_method_helps(attribute: str, some_method_narrows: bool, includes_ranking: bool) -> str:
    text = tr("No fix that was tried reliably closes a third of the failed gap by {attribute}.", attribute=attribute)
    if some_method_narrows:
        text = tr(
            "No fix that was tried closes a third of the failed gap by {attribute} without doing harm elsewhere.",
            attribute=attribute,
        )
    if includes_ranking:
        text += " " + tr(
            "The model knows less about these patients, which no threshold can fix: look at what their records miss."
        )
    return text


def _render_choice_vetoed(model: str, losers: str) -> str:
    if losers:
        return tr(
            '"{model}" looked best, but in a test on other patients it harms {losers}.', model=model, losers=losers
        )
    return tr('"{model}" looked best, but in a test on other patients it does not help.', model=model)


def _render_vetoed(losers: str) -> str:
    if losers:
        return tr("The training set chose it, but on the test set it lowers net benefit for {losers}.", losers=losers)
    return tr("The training set chose it, but on the test set it does not help the patients who are harmed.")


def format_site_list(names: list[str]) -> str:
    labels = [f'"{name}"' for name in names]
    if (omitted_count := len(labels) - _MAX_LISTED_SITES) > 1:
        labels[_MAX_LISTED_SITES:] = [tr("{count} more", count=format_integer(omitted_count))]
    return trn("the site {names}", "the sites {names}", len(names), names=join_with_and(labels)) if names else ""


def _render_no_fix_for_sites(sites: str) -> str:
    if sites:
        return tr("No correction by group is advised, since the fault lies mostly at {sites}.", sites=sites)
    return tr("No correction by group is advised, since the fault lies mostly in differences between sites.")


def _format_latest_weeks(week_count: int) -> str:
    return trn("the latest week", "the latest {count} weeks", week_count, count=week_count)


def _make_directional_renderer(higher_template: str, lower_template: str) -> Callable[..., str]:
    """Return a renderer that selects the template by the message's `higher` parameter."""
    return lambda higher, **parameters: tr(higher_template if higher else lower_template, **parameters)


# A value is a translatable template, or a function of the message's parameters if the sentence branches on them or
# formats them. Stored results hold the parameters' names, so those cannot be renamed.
_MESSAGE_TEMPLATES: dict[Code, str | Callable[..., str]] = {
    Code.AS_RECORDED: lambda text: text,
    Code.PHRASE: lambda text: tr(text),
    Code.GROUP: lambda attribute, group: tr("all stays") if attribute == ALL else f'{attribute} "{group}"',
    Code.HOSPITAL_SCORE: translatable('The hospital\'s own score, from the column "{column}".'),
    # The conditions of a subgroup.
    Code.CONJUNCTION: lambda conditions: conditions or tr("all stays"),
    Code.FEATURE_HAS_LABEL: lambda feature, label: f'{feature} "{label}"',
    Code.FEATURE_AT_LEAST: lambda feature, value: tr(
        "{feature} of {value} or more", feature=feature, value=format_general_number(value)
    ),
    Code.FEATURE_BELOW: lambda feature, value: tr(
        "{feature} below {value}", feature=feature, value=format_general_number(value)
    ),
    Code.FEATURE_IS_EMPTY: translatable("no {feature} recorded"),
    Code.FEATURE_IS_RECORDED: translatable("{feature} recorded"),
    # How a worse-off group differs in a feature.
    Code.VALUES_ARE_HIGHER: translatable("their recorded {feature} is higher"),
    Code.VALUES_ARE_LOWER: translatable("their recorded {feature} is lower"),
    Code.VALUES_DIFFER_GIVEN_OUTCOME: translatable("they differ in {feature} among stays with the same outcome"),
    Code.LABELS_DIFFER: translatable("they differ in {feature}"),
    Code.MORE_OFTEN_EMPTY: translatable("their {feature} is missing more often"),
    Code.LESS_OFTEN_EMPTY: translatable("their {feature} is missing less often"),
    Code.TELLS_LESS: translatable("their {feature} says less about who is at risk"),
    # Why a metric is undefined, or is suppressed although its group is large enough.
    Code.WOULD_ISOLATE: translatable("With the other figures, it would single out a few patients."),
    Code.NO_STAYS: translatable("The group has no stays."),
    Code.NO_DEATHS: translatable("The group has no {events}."),
    Code.NO_SURVIVORS: translatable("The group has no {others}."),
    Code.NO_FLAGS: translatable("No stay was flagged."),
    Code.ZERO_DENOMINATOR: translatable("None of the group's stays counts toward this figure."),
    Code.REFERENCE_HAS_NO_STAYS: translatable("The reference group has no stays."),
    Code.REFERENCE_HAS_NO_DEATHS: translatable("The reference group has no {events}."),
    Code.REFERENCE_HAS_NO_SURVIVORS: translatable("The reference group has no {others}."),
    Code.REFERENCE_HAS_NO_FLAGS: translatable("No stay of the reference group was flagged."),
    Code.NO_RISKS: translatable("The method gives decisions, not risks."),
    Code.SCORE_IN_POINTS: translatable("The score is in points, not risks."),
    Code.RISKS_ALL_ZERO: translatable("Every risk is zero."),
    Code.TOO_FEW_FOR_A_SLOPE: translatable("The group has fewer than 5 {events}, or fewer than 5 {others}."),
    Code.RISKS_DO_NOT_OVERLAP: translatable("The risks of {events} and of {others} do not overlap, or do not vary."),
    Code.NO_SHARED_SITES: translatable("The two groups have too little in common at any one site."),
    # Why a method was skipped, or failed to fit.
    Code.METHOD_FAILED: lambda error: error,
    Code.NO_BASELINE: translatable("The baseline, which it builds on, could not be fitted."),
    Code.TOO_FEW_PATIENTS: translatable(
        "It needs at least {fewest} training patients with the outcome, and as many without it."
    ),
    Code.TOO_FEW_GROUPS: translatable(
        "It needs two groups of {attribute} that each have at least {fewest} training patients with the outcome, and "
        "as many without it."
    ),
    Code.TOO_MANY_GROUPS: translatable("It handles two groups only, and {attribute} has {groups}."),
    Code.GROUP_IN_ONE_FOLD: translatable("A group's few {events} or {others} all fell in one fold."),
    Code.POINTS_RANK_BACKWARDS: translatable("More points do not go with more {events} in the training set."),
    Code.ATTRIBUTE_IS_NO_FEATURE: translatable(
        "The attribute's column is not a feature, so a copy would not differ from its stay."
    ),
    Code.ONLY_GROUP_FEATURES: translatable("Every feature is a group column."),
    Code.TOO_FEW_NEIGHBOURS: translatable(
        "It needs more than {neighbours} {events}, and as many {others}, in every fold."
    ),
    Code.TOO_MANY_DEATHS: translatable("Its neighbour search is too slow above {most} {events} in the training set."),
    Code.TRAINS_ITS_OWN_MODEL: translatable(
        "It trains a logistic regression of its own, so it cannot use this learner."
    ),
    Code.LEARNER_TAKES_NO_WEIGHTS: translatable("It weights the stays, and this learner takes no weights."),
    Code.LEARNER_PREPARES_COLUMNS: translatable("It edits the encoded features, and this learner encodes them itself."),
    # How the threshold was set.
    Code.THRESHOLD_TUNED: translatable("tuned for F2 out of fold"),
    Code.THRESHOLD_FROM_STUDY: translatable("set by the study"),
    Code.THRESHOLD_FROM_ALERT_RATE: lambda alert_rate: tr(
        "set to flag at most {percent}% of stays", percent=format_general_number(100 * alert_rate)
    ),
    # Why the gate cannot evaluate an attribute.
    Code.NOTHING_TO_COMPARE: translatable("It has no second group that is large enough to compare."),
    Code.REFERENCE_IS_TINY: translatable(
        "Its reference group has too few patients. Set another reference in study.toml."
    ),
    Code.GROUP_LACKS_THE_SCORE: translatable("One of its groups hardly ever has the score. Find out why."),
    Code.SCORE_IS_A_FLAG: translatable(
        "A flag alone cannot show whether the groups' {event} rates account for their gaps. "
        "Deliver the score behind it."
    ),
    Code.OVERDUE_OUTCOMES_COULD_OVERTURN: translatable(
        "Stays whose outcome is still pending could overturn the verdict."
    ),
    Code.PERFORMANCE_UNDECIDED: lambda fault: tr("It is not ruled out that {fault}", fault=lower_first_letter(fault)),
    # The faults of a model's performance, and of a score's feed.
    Code.RANKS_BACKWARDS: translatable("The model ranks patients backwards."),
    Code.RANKS_LIKE_CHANCE: translatable("The model ranks patients little better than chance."),
    Code.FLAGS_NOBODY: lambda threshold: tr(
        "The model flags almost nobody at its threshold of {threshold}.", threshold=format_threshold_value(threshold)
    ),
    Code.FLAGS_EVERYBODY: lambda threshold: tr(
        "The model flags almost everybody at its threshold of {threshold}.", threshold=format_threshold_value(threshold)
    ),
    Code.AUROC_DROPPED: translatable("The model ranks patients less well than before."),
    Code.RECALL_DROPPED: translatable("The model misses more {events} than before."),
    Code.COVERAGE_DROPPED: translatable("More {events} have no score than before."),
    Code.EVENTS_LACK_THE_SCORE: translatable("The score is missing far more often in {events} than in {others}."),
    Code.IN_GROUP: lambda fault, group: tr("For {group}: {fault}", group=group, fault=lower_first_letter(fault)),
    Code.IN_RECENT_MONTHS: lambda fault, start, end: tr(
        "From {start} to {end}, {fault}",
        start=format_period(start),
        end=format_period(end),
        fault=lower_first_letter(fault),
    ),
    Code.FEED_LACKS_SCORES: lambda weeks: tr(
        "In {period}, far fewer stays have a score than usual.", period=_format_latest_weeks(weeks)
    ),
    Code.FEED_FLAG_RATE_MOVED: lambda weeks: tr(
        "In {period}, the share of stays that are flagged is far from the usual one.",
        period=_format_latest_weeks(weeks),
    ),
    Code.FEED_SCORES_MOVED: lambda weeks: tr(
        "In {period}, the scores are far from their usual values.", period=_format_latest_weeks(weeks)
    ),
    # The recommendation.
    Code.KEEP_USING: translatable("Keep using it: harm beyond tolerance is ruled out for the groups that were judged."),
    Code.TOO_EARLY: translatable("It is too early to say: harm beyond tolerance is neither established nor ruled out."),
    Code.RECALIBRATE: translatable("Recalibrate it: its risks are shown to be wrong for all groups together."),
    Code.ADOPT: translatable(
        'Adopt "{model}": out of fold on the training set it narrows the breach by {attribute}, '
        "no group's net benefit is shown to fall, and the test set does not contradict this."
    ),
    Code.DO_NOT_RELY: translatable("Do not rely on it for these patients: {groups}. {cause}"),
    # Why no method is recommended under a failed gate.
    Code.NO_METHODS: translatable("No fix was tried, so there is none to recommend."),
    Code.NO_FIX_FOR_PERFORMANCE: translatable(
        "The fixes adjust for a group, and this fault is in the model as a whole."
    ),
    Code.NO_FIX_FOR_MISSING_SCORES: translatable("No fix can correct a stay that has no score."),
    Code.NO_FIX_FOR_UNRECORDED_GROUP: translatable(
        "A fix would rest on {attribute} being blank, which says little about a patient. Have the data team find where "
        "and why it is not recorded."
    ),
    Code.NO_FIX_FOR_SPARED_GROUP: translatable(
        "The gap comes from risks that are too low for {groups}. Correcting them would add alerts there, and spare "
        "nobody, so the committee must decide whether to."
    ),
    Code.NO_FIX_FOR_SITES: _render_no_fix_for_sites,
    Code.NO_FIX_WHILE_CONFOUNDED: translatable(
        "No correction by group is advised until the gap is shown among the patients of the same site."
    ),
    Code.NO_ALLOWED_METHOD_HELPS: translatable(
        "The study allows no fix that reads {attribute}, and no fix without it was found to work."
    ),
    Code.BREACH_BY_ANOTHER_ATTRIBUTE: translatable(
        'The fixes were tried for {attribute} alone. Ask the data team to try them for {other} (mitigate = "{other}").'
    ),
    Code.BREACH_IN_AN_INTERSECTION: translatable(
        "The fixes that were tried adjust for {attribute} alone, and the harm is to a combination of groups. Ask the "
        "data team to try the method multicalibration."
    ),
    Code.BREACH_NOT_IN_TRAINING: translatable(
        "The patients that a fix would learn from do not show the gap, as when it is new, so no fix can close it yet."
    ),
    Code.NO_METHOD_HELPS: _render_no_method_helps,
    Code.CHOICE_VETOED: _render_choice_vetoed,
    # Why a method is not the recommended one.
    Code.NOT_NEEDED: translatable("No breach by {attribute} fails the gate."),
    Code.FAILED_IN_A_FOLD: translatable(
        "It could not be fitted in every fold, so the training set cannot judge it: {cause}"
    ),
    Code.BREACH_IS_IN_THE_RISKS: translatable("It gives no risks, and the breach is in the risks."),
    Code.CLOSES_TOO_LITTLE: translatable("On the training set, it closes less than a third of the breach."),
    Code.LEAVES_HARMED_GROUP_UNCHANGED: translatable("It does next to nothing for the patients who are harmed."),
    Code.WIDENS_ANOTHER_BREACH: translatable("It narrows one breach, but widens another."),
    Code.HARMS_GROUPS: translatable("It lowers net benefit for {losers}."),
    Code.HARMS_OVERALL: translatable("It lowers net benefit over all stays."),
    Code.READS_FORBIDDEN_ATTRIBUTE: translatable("It reads {attribute}, which the study does not allow."),
    Code.RANDOM_IS_NOT_NEEDED: translatable("It decides some alerts at random, and another method helps without that."),
    Code.RUNNER_UP_IS_MORE_COMPLEX: translatable('It qualifies, but "{best}" does about as well, and is simpler.'),
    Code.RUNNER_UP_IS_RANDOM: translatable('It qualifies, but beside "{best}" it is random.'),
    Code.RUNNER_UP_NARROWS_FEWER: translatable('It qualifies, but beside "{best}" it narrows fewer of the breaches.'),
    Code.RUNNER_UP_GAINS_LESS: translatable(
        'It qualifies, but beside "{best}" it has a less certain gain in net benefit.'
    ),
    Code.RUNNER_UP_IS_NO_BETTER: translatable('It qualifies, but beside "{best}" it is no better.'),
    Code.VETOED: _render_vetoed,
    # Why an earlier breach cannot be compared.
    Code.TOLERANCE_WIDENED: translatable("the tolerance was widened"),
    Code.REFERENCE_CHANGED: translatable('the reference changed from "{before}" to "{after}"'),
    Code.GROUP_RENAMED: translatable("the group was renamed, or merged with another"),
    Code.GROUP_REMOVED: translatable("the group is no longer in the audit"),
    Code.GROUP_WITHHELD: translatable("the group's figures are now withheld"),
    Code.REDEFINED: translatable("the study changed {keys}"),
    Code.RECORD_ENDS_EARLIER: lambda before, after: tr(
        "the data now ends in {after}, and then it ended in {before}",
        before=format_period(before),
        after=format_period(after),
    ),
    # The privacy curve.
    Code.NO_PRIVACY_SECTION: translatable("The study has no [privacy] section."),
    Code.NO_PUBLIC_BOUNDS: translatable(
        "[privacy] in study.toml has no bounds or categories for: {features}. Add them from what is publicly known, "
        "not from the data; or list the features to use as features under [privacy]."
    ),
    Code.PRIVACY_CURVE_FAILED: translatable("The privacy curve could not be made, so this audit has none: {error}"),
    # Warnings on the deliveries.
    Code.FILE_UNMATCHED: translatable("Not read, since the name matches no table: {files}."),
    Code.FORMAT_UNREADABLE: translatable("Not read, since the format is not supported: {files}. Save them as CSV."),
    Code.OTHER_FILES_UNMATCHED: translatable(
        "Files under extracts/ that belong to no table, and were not read: {count}."
    ),
    Code.OTHER_FILES_NAMED: translatable("The files that belong to no table are: {files}."),
    Code.EXTRACT_INCOMPLETE: translatable('The extract "{extract}" was left out: it has no file yet for {tables}.'),
    Code.EXTRACTS_OVERDUE: lambda days: tr(
        "No extract has arrived for more than {days} days.", days=format_general_number(days)
    ),
    # Warnings on the cohort's values.
    Code.ACCEPTED: translatable(
        'The study accepts "{name}", which would otherwise stop the audit. Its reason is: {reason}'
    ),
    Code.ALWAYS_EMPTY: translatable('The feature "{feature}" is empty for every stay. Check its column and its join.'),
    Code.ACCENTS_DIFFER: translatable(
        'The feature "{feature}" has categories that differ only in accents. If they are one, apply strip_accents to '
        "it in cohort.sql."
    ),
    Code.LOW_CODE: translatable(
        'The lowest value of "{column}" is 0 or a number such as -1, and lies apart from the rest. If it stands for no '
        "value, list it for this column in its table's missing."
    ),
    Code.TWO_CLUSTERS: translatable(
        'The values of "{column}" form two clusters far apart, as when some are in another unit.'
    ),
    Code.OFTEN_UNDATED: translatable(
        'A tenth or more of the stays have no "{column}". They count in the whole record, but not in the recent months '
        "or the trends."
    ),
    Code.ROWS_FIND_NO_STAY: translatable(
        'Many rows of the table "{table}" match no row of "{other}" by "{column}". Unless that table covers more '
        "patients than the cohort, check how the identifiers are written."
    ),
    Code.DEATHS_LEFT_OUT: translatable(
        "cohort.sql leaves out a tenth or more of the {events}, in rows whose {event} rate is over twice the "
        "cohort's. Check its filters, and any join without LEFT."
    ),
    Code.IMPOSSIBLE_AGES: translatable(
        'Some values of "{column}" are below 0 or above {oldest}, and are used as they are. If it is an age in years, '
        "fix them, or list them for this column in its table's missing."
    ),
    Code.PLACEHOLDER_GROUP: translatable(
        'Cells of "{column}" such as NULL, NA or a dash count as the group "unknown". If one is a real label, list it '
        "in the values of groups.{attribute}. Otherwise list it in its table's missing."
    ),
    Code.PLACEHOLDER_PATIENT: translatable(
        'Cells of "{column}" such as NULL, NA or a dash are no identifier, so each such stay counts as a patient of '
        "its own. If that is right, list the cell in its table's missing."
    ),
    Code.PLACEHOLDER_OUTCOME: translatable(
        'Cells of "{column}" such as NULL, NA or "unknown" count as {others}, since negative takes every other value. '
        "If their outcome is not known, list them in the table's missing. Otherwise add them to negative."
    ),
    Code.STAYS_AFTER_DEATH: translatable(
        "Some patients have a stay that is dated after the one in which they died. Check the outcomes, the dates and "
        '"{column}".'
    ),
    Code.DATES_TOO_OLD: translatable(
        'The dates in "{column}" end before 1980. If they are numbers of days from SAS or Stata, they were read as '
        "Excel's. Export them as dates."
    ),
    Code.FAR_OFF_DATES: translatable(
        'Some values of "{column}" lie far from the other dates, as mistyped years do. Those stays count in the whole '
        "record, but not in the recent months or the trends."
    ),
    Code.MONTHS_LACKING: translatable(
        "These months have no stays, or only a handful, and are not in the recent months or the trends: {months}."
    ),
    Code.SCORE_TOO_ACCURATE: translatable(
        'The score "{score}" is so accurate that it was probably fitted on these stays, or computed once the outcome '
        "was known. Its figures would then be far better than in use."
    ),
    Code.NUMBER_USED_AS_CATEGORIES: translatable(
        'The feature "{feature}" looks like a number, but is used as categories. Unless it is a code, list it in its '
        "table's numbers."
    ),
    Code.ALL_NINES: translatable(
        'The highest value of "{column}" is all nines, and far above the rest. If it stands for no value, list it in '
        "its table's missing."
    ),
    Code.ONE_GROUP: translatable(
        'groups.{attribute} has fewer than two groups, so it has no gap to show. Check its column, "{column}".'
    ),
    Code.STAYS_NOT_COUNTED: translatable(
        "A few stays are left out of every figure, because subtracting one figure from another would single them out. "
        "That happens where fewer than {fewest} patients share a trait, such as a group or a missing score."
    ),
    Code.SCORE_OFTEN_MISSING: translatable(
        "A quarter or more of the stays lack the audited score in: {groups}. Those stays raise no alert."
    ),
    Code.OUTCOMES_OVERDUE: translatable(
        "Many outcomes are still pending, with no date or over {days} days after others have settled, in: {groups}. "
        "Check how the outcome is recorded, as an empty date can leave {others} pending."
    ),
    Code.INTERSECTIONS_SKIPPED: translatable(
        "These intersections have more than {limit} groups, and are not audited: {intersections}."
    ),
    # Drift warnings.
    Code.FAR_FEWER_ROWS: translatable("There are under half the usual number of rows in {files}."),
    Code.FAR_MORE_ROWS: translatable("There are over twice the usual number of rows in {files}."),
    Code.JOIN_RATE_MOVED: _make_directional_renderer(
        translatable("The share of rows that reach the cohort is far higher than usual in {files}."),
        translatable("The share of rows that reach the cohort is far lower than usual in {files}."),
    ),
    Code.EMPTY_SHARE_MOVED: _make_directional_renderer(
        translatable('The share of empty "{column}" is far higher than usual in {files}.'),
        translatable('The share of empty "{column}" is far lower than usual in {files}.'),
    ),
    Code.DEATH_RATE_MOVED: _make_directional_renderer(
        translatable("The {event} rate is far higher than usual in {files}."),
        translatable("The {event} rate is far lower than usual in {files}."),
    ),
    Code.VALUES_MOVED: _make_directional_renderer(
        translatable('The level of "{column}" is far higher than usual in {files}.'),
        translatable('The level of "{column}" is far lower than usual in {files}.'),
    ),
    Code.MIX_MOVED: translatable('The mix of values in "{column}" is far from the usual one in {files}.'),
    # Warnings on the stays to predict.
    Code.OFTEN_EMPTY: translatable(
        '"{column}" is empty far more often than in the audit, so the risks may be wrong. Check its join.'
    ),
    Code.UNSEEN_VALUES: translatable(
        '"{column}" has values that the audit never saw, so those stays\' risks may be wrong. Check its coding.'
    ),
    Code.UNUSUAL_VALUES: translatable(
        '"{column}" has values far from those of the audit, so the risks may be wrong. Check its unit.'
    ),
    Code.ROWS_NOT_PREDICTED: translatable(
        "cohort.sql filters out, or fails to join, some rows. They get no prediction, and number {rows}."
    ),
    Code.STAYS_LACK_THE_SCORE: translatable("Stays that lack the score get no risk and no flag. They number {stays}."),
}


def render_message(message: Message) -> str:
    """Return the sentence for `message` in the active language. `ResultView.render_message` also applies labels."""
    template = _MESSAGE_TEMPLATES[message.code]
    parameters = {name: _format_parameter(name, value) for name, value in message.parameters.items()}
    if not isinstance(template, str):
        return template(**parameters)
    formatted = {name: format_integer(value) if isinstance(value, int) else value for name, value in parameters.items()}
    return tr(template, **formatted)


def render_messages(messages: list[Message]) -> list[str]:
    return [render_message(message) for message in messages]


def render_faults(faults: list[Message]) -> str:
    """Join `faults` as sentences. Those of the recent months are consecutive, so only the first names the months."""
    messages, has_named_months = [], False
    for fault in faults:
        recent_fault = fault.parameters["fault"] if fault.code == Code.IN_RECENT_MONTHS else None
        messages.append(recent_fault if has_named_months and isinstance(recent_fault, Message) else fault)
        has_named_months |= fault.code == Code.IN_RECENT_MONTHS
    return " ".join(render_messages(messages))


def _format_parameter(name: str, value: MessageParameter) -> str | float:
    """Render nested messages, lists and months as text. Numbers and booleans are returned unchanged."""
    if isinstance(value, Message):
        return render_message(value)
    if isinstance(value, list):
        items = [str(_format_parameter(name, item)) for item in value]
        if name == "sites":
            return format_site_list(items)
        if name == "conditions" and items:
            return join_with_and(items)
        if name in ("files", "months"):
            return join_truncated(items, _MAX_LISTED_ITEMS, ", ")
        return ("; " if any(isinstance(item, Message) for item in value) else ", ").join(items)
    return format_period(str(value)) if name == "months" else value


def fill_text_fields(result_model: ResultModelT) -> ResultModelT:
    """Return a copy in which each text field, at any depth, is rendered from its `_code` or `_codes` field."""
    updates: dict[str, Any] = {}
    for name, value in vars(result_model).items():
        if type(value) in _SCALAR_TYPES:  # most fields are, and `isinstance` is slow for pydantic's classes
            continue
        if isinstance(value, ResultModel):
            updates[name] = fill_text_fields(value)
        elif isinstance(value, Message):
            updates[get_text_field_name(name)] = render_message(value)
        elif isinstance(value, list) and value:
            if isinstance(value[0], ResultModel):
                updates[name] = [fill_text_fields(item) for item in value]
            elif isinstance(value[0], Message):
                updates[get_text_field_name(name)] = render_messages(value)
    return result_model.model_copy(update=updates) if updates else result_model
