import pytest

from detector.audio.capture import devices
from detector.audio.capture.devices import Device, get_stable_name, get_unique_name, get_usb_port, select_device
from detector.errors import InputError


def make_devices(*names):
    return [Device(index, get_stable_name(name), 48_000, 1, 1, index == 0) for index, name in enumerate(names)]


def test_device_is_found_after_card_number_changes():
    available = make_devices("Other: Audio (hw:1,0)", "USB Mic: Audio (hw:2,0)", "USB Mic: Audio (hw:2,1)")
    assert select_device(available, "usb mic: Audio (hw:1,0)").index == 1


def test_full_name_takes_precedence_over_substring():
    assert select_device(make_devices("pulse monitor", "pulse"), "pulse").index == 1


def test_default_selects_the_system_default():
    assert select_device(make_devices("a", "sysdefault"), "default").index == 0


def test_ambiguous_name_is_rejected():
    with pytest.raises(InputError, match="several"):
        select_device(make_devices("USB Mic: Audio (hw:1,0)", "USB Mic: Audio (hw:2,0)"), "USB")


def test_exact_match_rejects_similar_name():
    with pytest.raises(InputError, match=r"no device 'Mic'.*'Mic 2'"):
        select_device(make_devices("Mic 2"), "Mic", exact_match=True)


@pytest.fixture
def usb_devices(tmp_path, monkeypatch):
    """An on-board card, and two identical USB microphones."""
    monkeypatch.setattr(devices, "SOUND_CLASS_DIRECTORY", tmp_path)
    for card, device in enumerate(["pci/0000:00:1f.3", "usb1/1-1/1-1.2/1-1.2:1.0", "usb1/1-1/1-1.2.3/1-1.2.3:1.0"]):
        (tmp_path / f"card{card}").mkdir()
        (tmp_path / f"card{card}" / "device").symlink_to(tmp_path / device)
    names = ["Board (hw:0,0)", "USB Mic: Audio (hw:1,0)", "USB Mic: Audio (hw:2,0)"]
    return [
        Device(index, get_stable_name(name), 48_000, 1, 1, False, get_usb_port(name))
        for index, name in enumerate(names)
    ]


def test_identical_devices_are_listed_with_their_ports(usb_devices):
    names = [get_unique_name(usb_devices, device) for device in usb_devices]
    assert names == ["Board #0", "USB Mic: Audio #0 port 1-1.2", "USB Mic: Audio #0 port 1-1.2.3"]


def test_unique_name_selects_its_device(usb_devices):
    for device in usb_devices:
        assert select_device(usb_devices, get_unique_name(usb_devices, device), exact_match=True) is device


@pytest.mark.parametrize(("query", "index"), [("usb Port 1-1.2", 1), ("port 1-1.2.3", 2)])
def test_port_selects_among_identical_devices(usb_devices, query, index):
    assert select_device(usb_devices, query).index == index


def test_unused_port_is_rejected(usb_devices):
    with pytest.raises(InputError, match="no device"):
        select_device(usb_devices, "USB Mic port 1-1.4")
