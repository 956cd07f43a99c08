"""Simulates a few trains. Each carriage runs the real daemon on its own thread."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detector.audio.source import PacedSource
from detector.core.types import FloatArray
from detector.daemon.service import run_service
from detector.offline.simulation.dsp import RATE_HZ
from detector.offline.simulation.scenario import simulate_scenario
from detector.settings.detection import DetectionSettings
from detector.settings.loader import Settings
from detector.settings.vehicle import VehicleSettings

LOOP_DURATION_S = 90
TIME_COMPRESSION = 1.6
CARRIAGE_COUNT = 3
TRAIN_SEEDS = {"T01": 3, "T02": 5, "T03": 8}
QUARREL_CARRIAGE = ("T01", "2")
QUARREL_START_S = 2.0
CROSSTALK_CARRIAGE = ("T01", "3")  # picks up the start of the quarrel
CROSSTALK_END_S = 6
CROSSTALK_GAIN = 0.6
SCREAM_CARRIAGE = ("T02", "1")
SCREAM_START_S = 4.0
DROPOUT_CARRIAGE = ("T03", "3")
DROPOUT_START_S = 6
DROPOUT_END_S = 50
# These two use the evidence rule, so that the demo does not depend on a model's danger score for synthetic voices.
ALARM_EVIDENCE_S = {QUARREL_CARRIAGE: 3.0, CROSSTALK_CARRIAGE: 6.0}


@dataclass(frozen=True)
class SimulatedBox:
    train: str
    carriage: str
    audio: FloatArray  # played in a loop


def get_next_stop_topic(train: str) -> str:
    return f"vehicle/{train}/next_stop"


def _simulate_ride(train: str, first_shout_s: float | None, *, starts_with_quarrel: bool = False) -> FloatArray:
    return simulate_scenario(
        TRAIN_SEEDS[train],
        LOOP_DURATION_S,
        first_shout_s=first_shout_s,
        starts_with_quarrel=starts_with_quarrel,
        time_compression=TIME_COMPRESSION,
    ).audio


def simulate_boxes() -> list[SimulatedBox]:
    """Return a box for each carriage. The carriages of a train share its background audio."""
    rides = {train: _simulate_ride(train, None) for train in TRAIN_SEEDS}
    audio = {(train, str(index + 1)): rides[train] for train in TRAIN_SEEDS for index in range(CARRIAGE_COUNT)}
    audio[QUARREL_CARRIAGE] = _simulate_ride(QUARREL_CARRIAGE[0], QUARREL_START_S, starts_with_quarrel=True)
    audio[SCREAM_CARRIAGE] = _simulate_ride(SCREAM_CARRIAGE[0], SCREAM_START_S)
    audio |= {key: audio[key].copy() for key in (CROSSTALK_CARRIAGE, DROPOUT_CARRIAGE)}
    crosstalk = CROSSTALK_GAIN * (audio[QUARREL_CARRIAGE] - audio[CROSSTALK_CARRIAGE])[: CROSSTALK_END_S * RATE_HZ]
    audio[CROSSTALK_CARRIAGE][: len(crosstalk)] += crosstalk
    audio[DROPOUT_CARRIAGE][DROPOUT_START_S * RATE_HZ : DROPOUT_END_S * RATE_HZ] = 0
    return [SimulatedBox(*key, samples) for key, samples in audio.items()]


def run_boxes(
    boxes: list[SimulatedBox], settings: Settings, directory: Path, duration_s: float, should_stop: Callable[[], bool]
) -> bool:
    """Run `boxes` for `duration_s`, with their state under `directory`. Return whether all alerts were delivered."""
    results = []

    def run_box(box: SimulatedBox) -> None:
        box_settings = replace(
            settings,
            train=box.train,
            carriage=box.carriage,
            state_dir=directory / box.train / box.carriage,
            remote_control=True,
            detection=DetectionSettings(alarm_evidence_s=ALARM_EVIDENCE_S.get((box.train, box.carriage))),
            vehicle=VehicleSettings(next_stop_topic=get_next_stop_topic(box.train)),
        )
        source = PacedSource(_iter_blocks(box.audio, settings.microphone.block_ms / 1000, duration_s), RATE_HZ)
        results.append(run_service(box_settings, {box_settings.input: source}, should_stop))

    threads = [threading.Thread(target=run_box, args=(box,), name=f"box {box.train}/{box.carriage}") for box in boxes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results == [True] * len(boxes)


def _iter_blocks(audio: FloatArray, block_s: float, duration_s: float) -> Iterator[FloatArray]:
    blocks = np.array_split(audio.astype(np.float32, copy=False)[:, None], round(LOOP_DURATION_S / block_s))
    return itertools.islice(itertools.cycle(blocks), math.ceil(duration_s / block_s))
