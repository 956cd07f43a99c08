"""Score a model against recordings with label tracks, or compare several models."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from detector.cli.options import (
    add_budget_option,
    add_model_options,
    add_recordings_argument,
    add_report_options,
    load_model_and_rule,
)

if TYPE_CHECKING:
    from detector.offline.evaluation.evaluator import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recordings_argument(parser, "recordings or directories; a.wav's labels are in a.txt or a.csv, or a speed log")
    add_model_options(parser, is_repeatable=True)
    add_budget_option(parser)
    parser.add_argument(
        "--pre-segmented",
        action="store_true",
        help="for the metrics by step, reset the state at each labelled segment, as the thesis does",
    )
    parser.add_argument(
        "--smoothing",
        choices=("none", "three", "block-50", "block-100", "block-200", "sliding"),
        default="none",
        help="smooth the decisions by step: over three steps, in blocks of 50 to 200 ms, or by the daemon's vote",
    )
    add_report_options(parser)
    parser.epilog = "In JSON, false_alarms counts false alerts, and false_alarms_of_alarm_severity counts false alarms."


def execute(options: argparse.Namespace) -> int:
    from detector.offline.evaluation.comparison import build_comparison_tables, compare_evaluations, format_conclusion
    from detector.offline.evaluation.summary import TERMS_NOTE, build_tables, format_recommendation
    from detector.table_formatter import format_tables

    if options.html:  # a missing dependency or an unwritable directory must fail before the evaluation
        from detector.offline.evaluation.report import render_comparison_report, render_evaluation_report

        options.html.parent.mkdir(parents=True, exist_ok=True)
    first, *others = evaluations = _evaluate_models(options)
    comparison = compare_evaluations(options.model, evaluations) if others else None
    if options.json:
        print(json.dumps(dataclasses.asdict(comparison or first)))
    elif comparison:
        print(format_tables(build_comparison_tables(comparison)), TERMS_NOTE, format_conclusion(comparison), sep="\n\n")
    else:
        print(format_tables(build_tables(first)), TERMS_NOTE, format_recommendation(first.advice), sep="\n\n")
    if options.html:
        html = render_comparison_report(comparison) if comparison else render_evaluation_report(first)
        options.html.write_text(html, encoding="utf-8", errors="replace")
    return 0


def _evaluate_models(options: argparse.Namespace) -> list[Evaluation]:
    """Evaluate each --model, or the configured one. All are loaded first, so that a wrong path fails at once."""
    from detector.model import get_shipped_path
    from detector.offline.evaluation.evaluator import evaluate_model
    from detector.offline.evaluation.task_scoring import ScoringProtocol
    from detector.offline.labels import load_labelled_recordings

    recordings = load_labelled_recordings(options.files)
    shipped_path = str(get_shipped_path("shout-detector.onnx"))
    paths = [shipped_path if name == "shipped" else name for name in options.model or [None]]
    models = [load_model_and_rule(argparse.Namespace(config=options.config, model=path)) for path in paths]
    protocol = ScoringProtocol(options.pre_segmented, options.smoothing)
    return [evaluate_model(recordings, model, rule, protocol, options.budget) for model, rule in models]
