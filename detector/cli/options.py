"""Options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detector.core.shout_tracker import ShoutRule
    from detector.model import Model
    from detector.settings.detection import DetectionSettings


def make_range_parser[Number: (int, float)](min_value: Number, max_value: Number) -> Callable[[str], Number]:
    """Return an argparse type for a number in the inclusive range, of the same type as `min_value`."""

    def parse_number(text: str) -> Number:
        try:
            value = type(min_value)(text)
        except ValueError:
            expected = "an integer" if isinstance(min_value, int) else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None
        if not min_value <= value <= max_value:
            raise argparse.ArgumentTypeError(f"{text} is out of range; use {min_value:g} to {max_value:g}")
        return value

    return parse_number


def add_model_options(parser: argparse.ArgumentParser, *, is_repeatable: bool = False) -> None:
    parser.add_argument("--config", type=Path, metavar="F", help="a YAML file of settings")
    if is_repeatable:
        help_text = "an ONNX file, or `shipped`; repeat it to compare models"
        parser.add_argument("--model", action="append", metavar="M", help=help_text)
    else:
        parser.add_argument("--model", metavar="M", help="an ONNX file in place of the shipped model")


def add_recordings_argument(parser: argparse.ArgumentParser, help_text: str, *, is_optional: bool = False) -> None:
    parser.add_argument("files", nargs="*" if is_optional else "+", type=_parse_path, metavar="FILE", help=help_text)


def _parse_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("this takes files and directories, and only `run --input` takes a URL")
    return Path(text)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--html", type=Path, metavar="F", help="also write a report with plots")


def add_box_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--input",
        action="append",
        metavar="SRC",
        help="a device, an audio file, - for raw PCM, an rtsp:// or rtp:// URL, or an .sdp file; may be repeated",
    )
    parser.add_argument("--broker", metavar="URL", help="mqtt://HOST:PORT or mqtts://HOST:PORT")
    parser.add_argument("--train", metavar="T", help="the train's name in topics (default: the host name)")
    parser.add_argument("--carriage", metavar="C", help="the carriage's name in topics (default: 1)")
    parser.add_argument("--state-dir", metavar="D", help="the directory of the outbox and the journal")


def add_daemon_options(parser: argparse.ArgumentParser) -> None:
    add_box_options(parser)
    parser.add_argument("--metrics", metavar="HOST:PORT|off", help="for /metrics and /health (default: 127.0.0.1:9464)")


def add_budget_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=make_range_parser(0.001, 1000.0),
        default=1.0,
        metavar="N",
        help="the maximum of false alerts an hour, which are notices and alarms without a shout (default: 1)",
    )


def load_model_and_settings(options: argparse.Namespace) -> tuple[Model, DetectionSettings]:
    from detector.model import Model
    from detector.settings.loader import load_settings

    settings = load_settings(options.config, {"model": options.model})
    return Model(settings.model), settings.detection


def load_model_and_rule(options: argparse.Namespace) -> tuple[Model, ShoutRule]:
    """Return the model and the rule that the daemon would use with the same settings."""
    model, detection = load_model_and_settings(options)
    return model, detection.apply_to_rule(model.description.rule)
