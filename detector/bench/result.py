"""The result of a bench run. The field names are the keys of `bench --json`, so they must not change."""

import platform
import socket
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

from detector.bench.box_inspection import Box
from detector.bench.findings import Part
from detector.threads import get_usable_core_count

Percentiles = dict[str, float]


@dataclass(frozen=True)
class SystemUnderTest:
    """Describes the box. It contains no secrets, because the report is shared."""

    date: str
    train: str
    carriage: str
    host: str
    machine: str
    versions: dict[str, str]
    model_sha256: str
    settings: dict[str, object]
    box: str | None  # its id
    state_directory: str

    @classmethod
    def from_box(cls, box: Box) -> SystemUnderTest:
        return cls(
            date=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            train=box.settings.train,
            carriage=box.settings.carriage,
            host=socket.gethostname(),
            machine=f"{platform.system()} {platform.release()}, {platform.machine()}, {get_usable_core_count()} cores",
            versions={
                "shout-detector": version("shout-detector"),
                "model": box.config.model.description.version,
                "onnxruntime": version("onnxruntime"),
                "python": platform.python_version(),
            },
            model_sha256=box.config.identity.sha256,
            settings=_list_settings(box),
            box=box.box_id,
            state_directory=str(box.settings.state_directory),
        )


def _list_settings(box: Box) -> dict[str, object]:
    """Return the settings in force. A microphone's are listed where they differ from the box's."""
    config, settings = box.config, box.settings
    box_wide = vars(config.rule)
    return {
        **{f"detection.{key}": value for key, value in box_wide.items() if value is not None},
        **{
            f"microphones.{name}.{key}": value
            for name, rule in config.rules.items()
            for key, value in vars(rule).items()
            if value != box_wide[key]
        },
        "model": config.identity.name,
        "remote_control": settings.remote_control,
        "revision": config.revision or None,
        "microphone.block_ms": settings.microphone.block_ms,
        "microphone.calm_block_ms": settings.microphone.idle_block_ms,
        "mqtt.prefix": settings.topic_prefix,
    }


@dataclass(frozen=True)
class Statistics:
    sounds: int
    misses: int  # sounds that were not detected or not delivered
    undelivered: int
    other_alerts: int
    quarrels: int
    quarrels_without_alarm: int
    harmless_sounds: int
    false_alerts: int  # events of either severity outside the labelled shouts
    false_alarms: int  # false alerts of severity "alarm"
    not_on_dashboard: int | None
    cpu_percent: float | None
    memory_mb: float | None
    latency_ms: dict[str, Percentiles]
    alerts_ms: list[dict[str, float]]
    alarms_ms: list[dict[str, float]]


@dataclass(frozen=True)
class BenchResult(Statistics):
    subject: SystemUnderTest
    audio: str
    path: str
    output_buffer_ms: float | None  # subtracted from every latency, with --play
    broker: str
    dashboard: str | None
    busy_cores: int
    by_microphones: dict[str, Statistics]  # for each group with the same settings; empty if there is only one
    faults: list[str]
    limitations: list[str]
    parts: list[Part]
