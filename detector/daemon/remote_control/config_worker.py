"""Applies configuration changes on a worker thread, so that loading a model blocks neither audio nor alerts."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from detector.daemon.delivery.sink import Sink
from detector.daemon.detection.loop import DetectionLoop
from detector.daemon.remote_control import model_registry
from detector.daemon.remote_control.config_manager import ConfigManager
from detector.daemon.remote_control.effective_config import EffectiveConfig
from detector.error_boundary import ErrorBoundary
from detector.protocol.codec import MAX_PAYLOAD_BYTES
from detector.protocol.desired_state import DesiredState
from detector.protocol.mqtt.connection import ReceivedMessage
from detector.protocol.reports import StatusFields
from detector.settings.loader import Settings

MAX_PENDING_DOCUMENTS = 100
POLL_INTERVAL_S = 30.0  # for the models directory and the quiet period
ACTIVATION_TIMEOUT_S = 30.0


class ConfigWorker:
    def __init__(
        self,
        manager: ConfigManager,
        loop: DetectionLoop,
        sink: Sink,
        reload_credentials: Callable[[], None],
        errors: ErrorBoundary,
    ) -> None:
        self._manager = manager
        self._loop = loop
        self._sink = sink
        self._reload_credentials = reload_credentials
        self._errors = errors
        self._active_model = manager.effective_config.model
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # safe in a signal handler
        self._documents: deque[tuple[bytes, bool]] = deque(maxlen=MAX_PENDING_DOCUMENTS)  # overflow drops the oldest
        self._installed_models: tuple[str, ...] = ()
        self._model_hashes: dict[str, str] = {}
        self._scan_models()
        self._subscribe()
        threading.Thread(target=self._run_jobs, name="config", daemon=True).start()

    @property
    def problems(self) -> Mapping[str, str]:
        return {}

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        return replace(fields, installed_models=self._installed_models, model_hashes=self._model_hashes)

    def request_reload(self, read_settings: Callable[[], Settings]) -> None:
        self._jobs.put(partial(self._reload_settings, read_settings))

    def close(self) -> None:
        self._jobs.put(None)

    def _subscribe(self) -> None:
        settings = self._manager.settings
        if settings.remote_control:
            self._sink.subscribe(f"{settings.topic_prefix}/{DesiredState.type}", self._enqueue_document)

    def _enqueue_document(self, message: ReceivedMessage) -> None:
        self._documents.append((bytes(message.payload[: MAX_PAYLOAD_BYTES + 1]), message.retain))
        if self._jobs.qsize() < MAX_PENDING_DOCUMENTS:
            self._jobs.put(self._apply_documents)

    def _run_jobs(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if (job := self._jobs.get(timeout=POLL_INTERVAL_S)) is None:
                    return
                with self._errors.guard("config_change"):
                    job()
            self._scan_models()
            with self._errors.guard("quiet_period"):
                self._manager.store.checkpoint_quiet_period()

    def _scan_models(self) -> None:
        with self._errors.guard("model_scan"):
            self._installed_models = model_registry.list_installed_models(self._manager.settings.models_directory)
            self._model_hashes = model_registry.compute_model_hashes(self._manager.settings)

    def _apply_documents(self) -> None:
        while self._documents:
            payload, is_retained = self._documents.popleft()
            self._manager.apply_desired_state(payload, self._activate_config, is_retained=is_retained)

    def _reload_settings(self, read_settings: Callable[[], Settings]) -> None:
        def read_settings_and_credentials() -> Settings:
            settings = read_settings()
            self._reload_credentials()
            return settings

        self._manager.reload_settings(read_settings_and_credentials, self._activate_config)
        self._subscribe()  # the broker resends the retained document, which the new settings may accept

    def _activate_config(self, config: EffectiveConfig) -> None:
        network = None if config.model is self._active_model else config.model.create_stream(len(config.rules))
        completion = self._loop.reconfigure(list(config.rules.values()), network)
        self._active_model = config.model
        with contextlib.suppress(TimeoutError):  # the loop has ended, or will apply the change when it resumes
            completion.result(ACTIVATION_TIMEOUT_S)
