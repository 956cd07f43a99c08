"""List the microphones."""

import argparse
import logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--outputs", action="store_true", help="list the devices that `bench --play` takes instead")
    parser.epilog = "Give a name, or a part of it that fits only one device, as --input. `port 1-1.2` names a USB port."


def execute(options: argparse.Namespace) -> int:
    from detector.audio.capture.devices import get_unique_name, list_devices
    from detector.table_formatter import format_table

    if options.outputs:
        print(*(device.name for device in list_devices("output")), sep="\n")
        return 0
    devices = list_devices()
    if not devices:
        logging.getLogger(__name__).warning(
            "no input device found; plug one in, and check that you are in the audio group"
        )
        return 0
    rows = []
    for device in devices:
        name = get_unique_name(devices, device)
        rows.append((name, device.rate_hz, device.channels, "yes" * device.is_default, device.port or ""))
    print(format_table(("name", "rate_hz", "channels", "default", "port"), rows))
    return 0
