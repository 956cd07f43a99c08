"""Lists, selects and opens sound devices by names that are stable across reboots. Only this imports sounddevice."""

import contextlib
import ctypes
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from detector.audio.capture.ipc import AudioSender, StreamHeader
from detector.errors import InputError, MissingDependencyError

DEFAULT_DEVICE_NAME = "default"
MIN_BUFFER_S = 0.06
BUFFER_BLOCKS = 3  # absorbs a late callback; with four or more, PortAudio delivers blocks in bursts
SOUND_CLASS_DIRECTORY = "/sys/class/sound"
MIN_PLUGIN_CHANNELS = 32  # ALSA's virtual devices report at least this many, regardless of the hardware


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    rate_hz: int
    channels: int
    max_channels: int
    is_default: bool
    port: str | None = None  # on USB, such as 1-1.2


def import_sounddevice() -> Any:
    try:
        import sounddevice
    except OSError:
        raise MissingDependencyError(
            "PortAudio is not installed; on Debian, run: apt-get install libportaudio2"
        ) from None
    return sounddevice


def get_stable_name(name: str) -> str:
    """Remove the card number, which changes between boots: `Mic: Audio (hw:2,1)` becomes `Mic: Audio #1`."""
    return re.sub(r"\s*\(hw:\d+,(\d+)\)$", lambda match: f" #{match[1]}", name.strip())


def get_usb_port(name: str) -> str | None:
    """Return the USB port of the card in the PortAudio device name `name`, or None."""
    card = re.search(r"\(hw:(\d+),\d+\)$", name.strip())
    if not card:
        return None
    interface = os.path.basename(os.path.realpath(f"{SOUND_CLASS_DIRECTORY}/card{card[1]}/device"))
    port = re.fullmatch(r"(\d+-[\d.]+):[\d.]+", interface)
    return port[1] if port else None


def get_unique_name(devices: Sequence[Device], device: Device) -> str:
    """Return the name of `device`, followed by its USB port if another of `devices` has the same name."""
    is_ambiguous = sum(other.name == device.name for other in devices) > 1
    return f"{device.name} port {device.port}" if is_ambiguous and device.port else device.name


def list_devices(direction: Literal["input", "output"] = "input") -> list[Device]:
    sounddevice = import_sounddevice()
    devices = []
    for info in sounddevice.query_devices():
        if max_channels := info[f"max_{direction}_channels"]:
            is_virtual = max_channels >= MIN_PLUGIN_CHANNELS and "(hw:" not in info["name"]
            device = Device(
                index=info["index"],
                name=get_stable_name(info["name"]),
                rate_hz=round(info["default_samplerate"]),
                channels=2 if is_virtual else max_channels,
                max_channels=max_channels,
                is_default=info["index"] == sounddevice.default.device[direction],
                port=get_usb_port(info["name"]),
            )
            devices.append(device)
    return devices


def open_device(
    name: str, exact_match: bool, rate_hz: int | None, channels: int | None, min_channels: int, block_ms: int
) -> AudioSender:
    device = select_device(list_devices(), name, exact_match=exact_match)
    _unload_unused_plugins()
    channels = channels or min(max(device.channels, min_channels), device.max_channels)
    rate_hz = rate_hz or device.rate_hz
    full_name = f"{device.name} port {device.port}" if _split_port(name)[1] else device.name
    sender = AudioSender(StreamHeader(full_name, rate_hz, channels, "f32le"))

    def handle_audio(data: Any, _frames: int, _time: Any, status: Any) -> None:
        sender.write(bytes(data), follows_gap=status.input_overflow)

    sounddevice = import_sounddevice()
    block_frames = rate_hz * block_ms // 1000
    buffer_s = max(BUFFER_BLOCKS * block_ms / 1000, MIN_BUFFER_S)
    try:
        stream = sender.producer = sounddevice.RawInputStream(
            rate_hz, block_frames, device.index, channels, "float32", buffer_s, callback=handle_audio
        )
        stream.start()
    except sounddevice.PortAudioError as error:
        raise InputError(f"{error}; check that the device is free, and takes microphone.rate_hz and channels") from None
    return sender


def select_device(devices: Sequence[Device], query: str, *, exact_match: bool = False) -> Device:
    """Return the only device whose name equals `query`, or contains it. `query` may end in a port: `port 1-1.2`."""
    name, port = _split_port(query)
    name = get_stable_name(name).casefold()
    candidates = [device for device in devices if port in (None, device.port)]
    matches = [device for device in candidates if device.name.casefold() == name]
    if not matches and not exact_match:
        if name == DEFAULT_DEVICE_NAME:
            matches = [device for device in candidates if device.is_default]
        else:
            matches = [device for device in candidates if name in device.name.casefold()]
    if len(matches) == 1:
        return matches[0]
    names = ", ".join(repr(get_unique_name(devices, device)) for device in matches or devices) or "none"
    if matches:
        raise InputError(f"{query!r} matches several devices ({names}); give one's whole name, or an ALSA alias")
    raise InputError(f"no device {query!r} (present: {names}); plug it in, or see `shout-detector devices`")


def _unload_unused_plugins() -> None:
    """Free the ALSA plug-ins that PortAudio loaded while probing devices, some of which link all of FFmpeg."""
    with contextlib.suppress(OSError, AttributeError):  # no ALSA, or no glibc
        ctypes.CDLL("libasound.so.2").snd_config_update_free_global()
        ctypes.CDLL(None).malloc_trim(0)


def _split_port(query: str) -> tuple[str, str | None]:
    parts = re.fullmatch(r"(.*?)\bport +(\d+-[\d.]+)\s*", query, re.IGNORECASE)
    return (parts[1], parts[2]) if parts else (query, None)
