"""A result's reasons and warnings, as codes with parameters. report/messages.py renders them as sentences."""

from enum import StrEnum, unique

from pydantic import BaseModel, ConfigDict


@unique
class Code(StrEnum):
    """The type of a message. The values are stored in results, so changing or removing one needs a migration."""

    AS_RECORDED = "as_recorded"  # a sentence from version 0.1.0, which stored no codes
    PHRASE = "phrase"  # a translatable label or description, in the parameter `text`
    GROUP = "group"
    HOSPITAL_SCORE = "hospital_score"

    # The conditions of a subgroup.
    CONJUNCTION = "conjunction"
    FEATURE_HAS_LABEL = "feature_has_label"
    FEATURE_AT_LEAST = "feature_at_least"
    FEATURE_BELOW = "feature_below"
    FEATURE_IS_EMPTY = "feature_is_empty"
    FEATURE_IS_RECORDED = "feature_is_recorded"

    # How a group that is served worse differs in a feature.
    VALUES_ARE_HIGHER = "values_are_higher"
    VALUES_ARE_LOWER = "values_are_lower"
    VALUES_DIFFER_GIVEN_OUTCOME = "values_differ_given_outcome"
    LABELS_DIFFER = "labels_differ"
    MORE_OFTEN_EMPTY = "more_often_empty"
    LESS_OFTEN_EMPTY = "less_often_empty"
    TELLS_LESS = "tells_less"

    # Why a figure is undefined, or is withheld although its group is large enough.
    WOULD_ISOLATE = "would_isolate"
    NO_STAYS = "no_stays"
    NO_DEATHS = "no_deaths"
    NO_SURVIVORS = "no_survivors"
    NO_FLAGS = "no_flags"
    ZERO_DENOMINATOR = "zero_denominator"
    REFERENCE_HAS_NO_STAYS = "reference_has_no_stays"
    REFERENCE_HAS_NO_DEATHS = "reference_has_no_deaths"
    REFERENCE_HAS_NO_SURVIVORS = "reference_has_no_survivors"
    REFERENCE_HAS_NO_FLAGS = "reference_has_no_flags"
    NO_RISKS = "no_risks"
    SCORE_IN_POINTS = "score_in_points"
    RISKS_ALL_ZERO = "risks_all_zero"
    TOO_FEW_FOR_A_SLOPE = "too_few_for_a_slope"
    RISKS_DO_NOT_OVERLAP = "risks_do_not_overlap"
    NO_SHARED_SITES = "no_shared_sites"

    # Why a method has no model.
    METHOD_FAILED = "method_failed"
    NO_BASELINE = "no_baseline"
    TOO_FEW_PATIENTS = "too_few_patients"
    TOO_FEW_GROUPS = "too_few_groups"
    TOO_MANY_GROUPS = "too_many_groups"
    GROUP_IN_ONE_FOLD = "group_in_one_fold"
    POINTS_RANK_BACKWARDS = "points_rank_backwards"
    ATTRIBUTE_IS_NO_FEATURE = "attribute_is_no_feature"
    ONLY_GROUP_FEATURES = "only_group_features"
    TOO_FEW_NEIGHBOURS = "too_few_neighbours"
    TOO_MANY_DEATHS = "too_many_deaths"
    TRAINS_ITS_OWN_MODEL = "trains_its_own_model"
    LEARNER_TAKES_NO_WEIGHTS = "learner_takes_no_weights"
    LEARNER_PREPARES_COLUMNS = "learner_prepares_columns"

    # How the threshold was set.
    THRESHOLD_TUNED = "threshold_tuned"
    THRESHOLD_FROM_STUDY = "threshold_from_study"
    THRESHOLD_FROM_ALERT_RATE = "threshold_from_alert_rate"

    # Why an attribute cannot be judged.
    NOTHING_TO_COMPARE = "nothing_to_compare"
    REFERENCE_IS_TINY = "reference_is_tiny"
    RANKS_BACKWARDS = "ranks_backwards"
    GROUP_LACKS_THE_SCORE = "group_lacks_the_score"
    SCORE_IS_A_FLAG = "score_is_a_flag"
    OVERDUE_OUTCOMES_COULD_OVERTURN = "overdue_outcomes_could_overturn"
    PERFORMANCE_UNDECIDED = "performance_undecided"

    # The faults of a model's performance, and of a score's feed.
    RANKS_LIKE_CHANCE = "ranks_like_chance"
    FLAGS_NOBODY = "flags_nobody"
    FLAGS_EVERYBODY = "flags_everybody"
    AUROC_DROPPED = "auroc_dropped"
    RECALL_DROPPED = "recall_dropped"
    COVERAGE_DROPPED = "coverage_dropped"
    EVENTS_LACK_THE_SCORE = "events_lack_the_score"
    IN_GROUP = "in_group"  # the parameter `fault` applies to `group`
    IN_RECENT_MONTHS = "in_recent_months"  # the parameter `fault` applies to the months from `start` to `end`
    FEED_LACKS_SCORES = "feed_lacks_scores"
    FEED_FLAG_RATE_MOVED = "feed_flag_rate_moved"
    FEED_SCORES_MOVED = "feed_scores_moved"

    # The advice.
    KEEP_USING = "keep_using"
    TOO_EARLY = "too_early"
    RECALIBRATE = "recalibrate"
    ADOPT = "adopt"
    DO_NOT_RELY = "do_not_rely"

    # Why no method is recommended under a failed gate.
    NO_METHODS = "no_methods"
    NO_FIX_FOR_PERFORMANCE = "no_fix_for_performance"
    NO_FIX_FOR_MISSING_SCORES = "no_fix_for_missing_scores"
    NO_FIX_FOR_UNRECORDED_GROUP = "no_fix_for_unrecorded_group"
    NO_FIX_FOR_SPARED_GROUP = "no_fix_for_spared_group"
    NO_FIX_FOR_SITES = "no_fix_for_sites"
    NO_FIX_WHILE_CONFOUNDED = "no_fix_while_confounded"
    NO_ALLOWED_METHOD_HELPS = "no_allowed_method_helps"
    BREACH_BY_ANOTHER_ATTRIBUTE = "breach_by_another_attribute"
    BREACH_IN_AN_INTERSECTION = "breach_in_an_intersection"
    BREACH_NOT_IN_TRAINING = "breach_not_in_training"
    NO_METHOD_HELPS = "no_method_helps"
    CHOICE_VETOED = "choice_vetoed"

    # Why a method is not the recommended one.
    NOT_NEEDED = "not_needed"
    FAILED_IN_A_FOLD = "failed_in_a_fold"
    BREACH_IS_IN_THE_RISKS = "breach_is_in_the_risks"
    CLOSES_TOO_LITTLE = "closes_too_little"
    LEAVES_HARMED_GROUP_UNCHANGED = "leaves_harmed_group_unchanged"
    WIDENS_ANOTHER_BREACH = "widens_another_breach"
    HARMS_GROUPS = "harms_groups"
    HARMS_OVERALL = "harms_overall"
    READS_FORBIDDEN_ATTRIBUTE = "reads_forbidden_attribute"
    RANDOM_IS_NOT_NEEDED = "random_is_not_needed"
    RUNNER_UP_IS_MORE_COMPLEX = "runner_up_is_more_complex"
    RUNNER_UP_IS_RANDOM = "runner_up_is_random"
    RUNNER_UP_NARROWS_FEWER = "runner_up_narrows_fewer"
    RUNNER_UP_GAINS_LESS = "runner_up_gains_less"
    RUNNER_UP_IS_NO_BETTER = "runner_up_is_no_better"
    VETOED = "vetoed"

    # Why an earlier breach cannot be compared.
    TOLERANCE_WIDENED = "tolerance_widened"
    REFERENCE_CHANGED = "reference_changed"
    GROUP_RENAMED = "group_renamed"
    GROUP_REMOVED = "group_removed"
    GROUP_WITHHELD = "group_withheld"
    REDEFINED = "redefined"
    RECORD_ENDS_EARLIER = "record_ends_earlier"

    # The privacy curve.
    NO_PRIVACY_SECTION = "no_privacy_section"
    NO_PUBLIC_BOUNDS = "no_public_bounds"
    PRIVACY_CURVE_FAILED = "privacy_curve_failed"

    # Warnings on the deliveries.
    FILE_UNMATCHED = "file_unmatched"
    FORMAT_UNREADABLE = "format_unreadable"
    OTHER_FILES_UNMATCHED = "other_files_unmatched"
    OTHER_FILES_NAMED = "other_files_named"
    EXTRACT_INCOMPLETE = "extract_incomplete"
    EXTRACTS_OVERDUE = "extracts_overdue"

    # Warnings on the cohort's values.
    ACCEPTED = "accepted"
    NUMBER_USED_AS_CATEGORIES = "number_used_as_categories"
    ALWAYS_EMPTY = "always_empty"
    ACCENTS_DIFFER = "accents_differ"
    ALL_NINES = "all_nines"
    LOW_CODE = "low_code"
    TWO_CLUSTERS = "two_clusters"
    IMPOSSIBLE_AGES = "impossible_ages"
    ONE_GROUP = "one_group"
    PLACEHOLDER_GROUP = "placeholder_group"
    PLACEHOLDER_PATIENT = "placeholder_patient"
    PLACEHOLDER_OUTCOME = "placeholder_outcome"
    STAYS_AFTER_DEATH = "stays_after_death"
    ROWS_FIND_NO_STAY = "rows_find_no_stay"
    DEATHS_LEFT_OUT = "deaths_left_out"
    OFTEN_UNDATED = "often_undated"
    DATES_TOO_OLD = "dates_too_old"
    FAR_OFF_DATES = "far_off_dates"
    MONTHS_LACKING = "months_lacking"
    SCORE_TOO_ACCURATE = "score_too_accurate"
    SCORE_OFTEN_MISSING = "score_often_missing"
    STAYS_NOT_COUNTED = "stays_not_counted"
    OUTCOMES_OVERDUE = "outcomes_overdue"
    INTERSECTIONS_SKIPPED = "intersections_skipped"

    # Warnings of drift.
    FAR_FEWER_ROWS = "far_fewer_rows"
    FAR_MORE_ROWS = "far_more_rows"
    JOIN_RATE_MOVED = "join_rate_moved"
    EMPTY_SHARE_MOVED = "empty_share_moved"
    DEATH_RATE_MOVED = "death_rate_moved"
    VALUES_MOVED = "values_moved"
    MIX_MOVED = "mix_moved"

    # Warnings on the stays to predict.
    OFTEN_EMPTY = "often_empty"
    UNSEEN_VALUES = "unseen_values"
    UNUSUAL_VALUES = "unusual_values"
    ROWS_NOT_PREDICTED = "rows_not_predicted"
    STAYS_LACK_THE_SCORE = "stays_lack_the_score"


class Message(BaseModel):
    """A machine-readable reason or warning. The corresponding text field has the same content as a sentence."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    code: Code
    parameters: dict[str, "MessageParameter"] = {}


MessageParameter = bool | int | float | str | list[str] | Message | list[Message]
Message.model_rebuild()


def make_message(code: Code, **parameters: MessageParameter) -> Message:
    return Message(code=code, parameters=parameters)


def translatable(text: str) -> str:
    """Mark `text` for the translation catalogue. It is translated, and {events} substituted, when it is rendered."""
    return text


def make_phrase(text: str) -> Message:
    """Wrap `text`, which must be marked with `translatable`, in a message."""
    return make_message(Code.PHRASE, text=text)
