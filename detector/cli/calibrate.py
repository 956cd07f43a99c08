"""Choose thresholds for budgets of false alerts and false alarms, and measure their effect on recall."""

import argparse
from pathlib import Path

from detector.cli.options import (
    add_budget_option,
    add_model_options,
    add_recordings_argument,
    load_model_and_settings,
    make_range_parser,
)
from detector.errors import InputError

DEFAULT_ALARM_FRACTION = 1 / 3  # of --budget, so that the audio that confirms --budget can also set the alarm threshold


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recordings_argument(parser, "recordings or directories, made with the box's own microphone")
    add_model_options(parser)
    add_budget_option(parser)
    parser.add_argument(
        "--alarm-budget",
        type=make_range_parser(0.001, 1000.0),
        metavar="N",
        help="the maximum of false alarms an hour, without notices (default: a third of --budget)",
    )
    parser.add_argument(
        "--level-floor",
        action="store_true",
        help="also choose level_floor_dbfs; only if the recordings have the box's own fixed gain",
    )
    parser.add_argument(
        "--corpus", type=Path, metavar="DIR", help="measure recall with this corpus's shouts instead of synthetic ones"
    )
    parser.epilog = "Prints a section for the configuration file. An alert on a labelled shout is not false."


def execute(options: argparse.Namespace) -> int:
    from detector.daemon.self_test.model_check import check_rule, run_model_check
    from detector.offline.corpus import Corpus
    from detector.offline.evaluation.calibration import calibrate_alarm_threshold, calibrate_rule, validate_recall
    from detector.offline.evaluation.recall_estimation import RecallEstimator, load_vocalisations
    from detector.offline.evaluation.score_traces import trace_recordings
    from detector.offline.evaluation.summary import format_calibration_notes
    from detector.offline.evaluation.threshold_sweep import HourlyBudget
    from detector.offline.labels import load_labelled_recordings

    recordings = load_labelled_recordings(options.files, allow_unlabelled=True)
    real_clips = load_vocalisations(Corpus.open(options.corpus)) if options.corpus else {}
    model, detection = load_model_and_settings(options)
    rule = detection.apply_to_rule(model.description.rule)
    budget = HourlyBudget(options.budget, model.description.rule.threshold)
    alarms_per_hour = options.alarm_budget or options.budget * DEFAULT_ALARM_FRACTION
    alarm_budget = HourlyBudget(alarms_per_hour, model.description.rule.alarm_threshold or 1.0)

    traces = trace_recordings(recordings, model, rule)
    result = calibrate_rule(traces, rule, budget, with_floor=options.level_floor)
    result = calibrate_alarm_threshold(traces, result, alarm_budget, budget)
    estimator = RecallEstimator(traces, model, real_clips)
    estimates = estimator.estimate_recall(rule), estimator.estimate_recall(result.rule)
    validate_recall(result, *estimates)
    if failure := check_rule(run_model_check(model), result.rule):
        cause = f"the settings for this budget would fail a box's built-in check, since {failure.reason}"
        raise InputError(f"{cause}; raise --budget, omit your own detection settings, or fine-tune on these recordings")

    alarm_limit = f" and {alarms_per_hour:.3g} false alarms" if rule.alarm_threshold else ""
    hours = result.after.ordinary_hours
    print(f"# From {hours:.2f} h without shouts, for at most {budget.per_hour:g} false alerts{alarm_limit} an hour.")
    for line in format_calibration_notes(rule, result, estimator, *estimates):
        print(f"# {line}".rstrip())
    # The output replaces the current section, so it repeats that section's other keys.
    calibrated_keys = ("threshold", "alarm_threshold", "level_floor_dbfs")
    section = vars(detection) | {key: getattr(result.rule, key) for key in calibrated_keys}
    print("detection:")
    for key, value in section.items():
        if value is not None:
            print(f"  {key}: {value:g}")
    return 0
