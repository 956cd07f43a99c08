"""Train a model on a corpus, fine-tune one on labelled recordings, or train one of the thesis's systems."""

import argparse
from pathlib import Path

from detector.cli.options import add_recordings_argument, make_range_parser
from detector.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recordings_argument(parser, "recordings with label tracks: for --from, or a thesis recipe", is_optional=True)
    parser.add_argument("--output", "-o", type=Path, required=True, metavar="M", help="the ONNX file to write")
    parser.add_argument("--corpus", type=Path, metavar="DIR", help="a directory of clips, listed in its clips.csv")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--recipe", type=Path, metavar="F", help="default: the shipped model's recipe")
    start.add_argument("--from", dest="base", metavar="MODEL", help="fine-tune this ONNX file, or `shipped`")
    parser.add_argument("--start-from", metavar="MODEL", help="with --corpus: begin with this model's voice network")
    parser.add_argument(
        "--steps",
        type=make_range_parser(1, 10_000_000),
        metavar="N",
        help="steps for each network, instead of the recipe's; with --from, for the phases only",
    )
    parser.add_argument(
        "--work-dir", type=Path, metavar="D", help="checkpoints and synthesised sounds (default: M.work)"
    )
    parser.add_argument(
        "--workers",
        type=make_range_parser(0, 64),
        default=1,
        metavar="N",
        help="processes that mix scenes (default: 1)",
    )
    parser.add_argument(
        "--threads", type=make_range_parser(1, 64), default=1, metavar="N", help="threads for the network (default: 1)"
    )
    parser.epilog = "Run the same command again to resume after an interruption."


def execute(options: argparse.Namespace) -> int:
    from detector.model import get_shipped_path
    from detector.offline.corpus import Corpus
    from detector.offline.labels import load_labelled_recordings
    from detector.settings.parser import parse_document, read_yaml

    recipe_path = options.recipe or get_shipped_path("recipe.yaml")
    recipe = read_yaml(recipe_path)
    is_system = "network" in recipe
    _check_usage(options, is_system=is_system)
    recordings = load_labelled_recordings(options.files)
    corpus = Corpus.open(options.corpus) if options.corpus else Corpus(Path(), [])

    from detector.offline.thesis.job import train_system
    from detector.offline.thesis.recipe import SystemRecipe
    from detector.offline.training import jobs
    from detector.offline.training.export import ExportError
    from detector.offline.training.recipe import Recipe

    work_directory = options.work_dir or options.output.with_suffix(".work")
    job = jobs.Job(corpus, options.output, work_directory, options.steps, options.workers, options.threads)
    try:
        if options.base:
            jobs.fine_tune_detector(job, _resolve_model_path(options.base), recordings)
        elif is_system:
            train_system(job, parse_document(SystemRecipe, recipe, recipe_path), recordings)
        else:
            initial_model_path = options.start_from and _resolve_model_path(options.start_from)
            jobs.train_detector(job, parse_document(Recipe, recipe, recipe_path), initial_model_path)
    except ExportError as error:
        raise SystemExit(f"shout-detector: {error}") from None
    print(options.output)
    return 0


def _resolve_model_path(name: str) -> Path:
    from detector.model import get_shipped_path

    return get_shipped_path("shout-detector.onnx") if name == "shipped" else Path(name)


def _check_usage(options: argparse.Namespace, *, is_system: bool) -> None:
    if is_system and (options.corpus or not options.files):
        raise InputError("this recipe needs labelled recordings; write: train --recipe F FILE... --output M")
    if not is_system and bool(options.base) != bool(options.files):
        raise InputError("fine-tuning needs both a model and recordings; write: train --from MODEL FILE... --output M")
    if not (options.files or options.corpus):
        raise InputError("no training data; give --corpus DIR, or --from MODEL and recordings")
    if options.start_from and options.files:
        raise InputError("--start-from is for training on a corpus; to fine-tune on recordings, use --from")
    if options.output.is_dir():
        raise InputError(f"{options.output} is a directory; give the name of an .onnx file")
