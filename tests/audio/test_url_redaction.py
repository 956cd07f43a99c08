import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from detector.audio.url_redaction import escape_camera_url, is_url_like, redact_input_name

URL_PREFIXES = [
    *("rtsp://", "RTSPS://", "http://"),
    *("", " ", "rtsp:/", "rtsp//", "rtsp:", "rstp://", "rtsp;//", "//", '"rtsp://'),
]
URL_TEMPLATES = [
    "admin:{}@cam/stream",
    "admin:{}@10.0.0.7:554",
    "admin:{}@10.0.0.7/a.wav",
    "admin:{}@",
    "admin:{}",
    "default:{}",
    "user=admin password={}",
    "admin:{}@/stream",
    "cam/user=u&password={}",
    "cam?pw={}",
    "admin {}@cam/stream",
    "cam/{}/live",
    "10.0.0.7/{}",
    "cam.local:554/{}/live",
]
SPECIAL_CHARACTERS = st.text("/?#@: &=%[1é", max_size=3)


@settings(max_examples=600)
@given(st.sampled_from(URL_PREFIXES), st.sampled_from(URL_TEMPLATES), SPECIAL_CHARACTERS)
@example("", "cam/{}/live", "@")
def test_redacted_name_contains_no_secret(prefix, template, special_characters):
    assert "hunter" not in redact_input_name(prefix + template.format(f"hunter{special_characters}hunter"))


@pytest.mark.parametrize("url", ["rtsp://admin:4711", "rtsp://admin:4711/live", "rtsp://admin:4711cam/live"])
def test_user_info_without_at_sign_is_redacted(url):
    assert redact_input_name(url) == "rtsp://..."


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://u:p#/@x@10.0.0.7:554/live?token=t", "rtsp://10.0.0.7:554"),
        ("rtsp://u:p@door-cam:8554/live", "rtsp://door-cam:8554"),
        ("rtsp://door-cam/live", "rtsp://door-cam"),
        ("rtp://[::1]:5004?encoding=L16", "rtp://[::1]:5004"),
    ],
)
def test_redacted_url_keeps_host(url, expected):
    assert redact_input_name(url) == expected


@pytest.mark.parametrize(
    "name",
    [
        "default",
        "plughw:CARD=Mic,DEV=0",
        "front:CARD=Mic",
        "USB: Audio (hw:1,0)",
        "HDA Intel: ALC887/VD Analog #0",
        "Mic: USB @ 48k",
        "/a/b@c/d=1.wav",
    ],
)
def test_device_or_file_name_is_not_redacted(name):
    assert not is_url_like(name)
    assert redact_input_name(name) == name


@settings(max_examples=200)
@given(
    SPECIAL_CHARACTERS,
    st.sampled_from(["10.0.0.7", "10.0.0.7:554", "door-cam", "[::1]:8554"]),
    st.sampled_from(["", "/a?b=1"]),
)
def test_escaped_url_preserves_password(special_characters, host, path):
    password = f"12{special_characters}z".replace("%1", "%")
    parts = urlsplit(escape_camera_url(f"rtsp://admin:{password}@{host}{path}"))
    assert parts.username == "admin"
    assert unquote(parts.password) == password
    assert parts.netloc.partition("@")[2] == host


@pytest.mark.parametrize("url", ["rtsp://u:p%23@cam/a", "rtsp://10.0.0.7:554/a@b", "rtsp://u:p@10.0.0.7/a?mail=x@y.z"])
def test_escaping_leaves_valid_url_unchanged(url):
    assert escape_camera_url(url) == url


def test_password_is_removed_from_command_line():
    program = (
        "import sys; from detector.audio.url_redaction import redact_command_line\n"
        "redact_command_line(sys.argv[2]); print(open('/proc/self/cmdline').read().split(chr(0))[3:6], sys.argv[2])"
    )
    url = "rtsp://admin:hunter@10.0.0.7/live"
    output = subprocess.check_output([sys.executable, "-c", program, "--input", url, "--more"], text=True)
    assert output == f"{['--input', 'rtsp://10.0.0.7'.ljust(len(url)), '--more']} {url}\n"
