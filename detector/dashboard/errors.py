"""Errors that reject a request, with messages of the form "cause; remedy", and labels for unexpected errors."""

from enum import StrEnum


class EntryPoint(StrEnum):
    """Where the error boundary catches an unexpected exception. The values are metric labels."""

    MQTT_SESSION = "mqtt_session"  # caught by Reconnector
    MQTT_MESSAGE = "mqtt_message"
    MQTT_PUBLISH = "mqtt_publish"
    STORED_ROW = "stored_row"
    PERIODIC_TASK = "periodic_task"
    INCIDENT_LISTENER = "incident_listener"
    LIVE_UPDATE = "live_update"
    HTTP_REQUEST = "http_request"
    NOTIFICATION = "notification"


class RequestError(Exception):
    """The request is invalid."""


class NotFoundError(RequestError):
    pass


class ConflictError(RequestError):
    """The state has changed since the user last saw it."""


class NotLoggedInError(RequestError):
    pass


class TooManyAttemptsError(RequestError):
    pass


class StorageError(RequestError):
    pass
