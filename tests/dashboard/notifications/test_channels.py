import pytest
from standardwebhooks import Webhook

from detector.dashboard.notifications.channels import open_channels
from detector.dashboard.notifications.notification import Notification
from detector.errors import InputError
from detector.settings.loader import load_settings
from tests.support.notifications import SECRET

WEBHOOK = 'name: recorder, webhook: "https://video.example/?token=hidden"'


@pytest.fixture
def open_targets(enter_context, tmp_path):
    def open_text(*targets, secret=SECRET, encoding="utf-8"):
        (tmp_path / "key").write_bytes(secret.encode(encoding))
        lines = ["dashboard:", "  notifications:", *(f"    - {{{target}}}" for target in targets)]
        (tmp_path / "dashboard.yaml").write_text("\n".join(lines))
        return enter_context(open_channels(load_settings(tmp_path / "dashboard.yaml", {}).dashboard))

    return open_text


@pytest.mark.parametrize("secret", [SECRET, f"\ufeff{SECRET}\r\n", f"\n {SECRET} \n\n", SECRET.rstrip("=")])
def test_secret_variants_give_same_signature(open_targets, receiver, secret):
    (channel,) = open_targets(f'name: recorder, webhook: "{receiver.url}", secret_file: key', secret=secret)
    channel.sender.send_notifications([Notification(key="1", event="test", at_s=0)])
    assert Webhook(SECRET).verify(receiver.requests[0].body, receiver.requests[0].headers)["type"] == "test"


@pytest.mark.parametrize(
    ("secret", "encoding", "expected"),
    [
        ("\n", "utf-8", "is empty"),
        ("hidden" * 8, "utf-8", "line 1: not whsec_"),
        ("whsec_hidden", "utf-8", "line 1: not whsec_"),
        (f"{SECRET}\nwhsec_hidden, with é {'x' * 30}", "utf-8", "line 2: not whsec_"),
        (SECRET, "utf-16", "save it as UTF-8"),
        ("hidden" * 20_000, "utf-8", "larger than 64 KiB"),
    ],
    ids=range(6),
)
def test_invalid_secret_is_refused_unquoted(open_targets, secret, encoding, expected):
    with pytest.raises(InputError, match=f"target 'recorder': secret_file .*{expected}") as error:
        open_targets(f"{WEBHOOK}, secret_file: key", secret=secret, encoding=encoding)
    assert "hidden" not in str(error.value)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("name: a", "exactly one of webhook and apprise_file"),
        (f"{WEBHOOK}, apprise_file: key", "exactly one of webhook and apprise_file"),
        (WEBHOOK, "without secret_file"),
        (f"{WEBHOOK}, secret_file: absent", "absent: No such file"),
        (f"{WEBHOOK}, secret_file: whsec_hidden", "holds a secret or a URL"),
        (f"{WEBHOOK}, secret_file: key, ca_file: key", "ca_file: "),
        (f"{WEBHOOK}, secret_file: key, events: [open]", "use opened or repeated"),
        (f"{WEBHOOK}, secret_file: key, events: []", "empty list"),
        (f"{WEBHOOK}, secret_file: key, trains: 'T01, T02'", "in brackets"),
        ("name: a, apprise_file: 'tgram://hidden/1'", "holds a secret or a URL"),
        ("name: a, apprise_file: key, secret_file: key", "only to a webhook"),
        ("name: a, secret_file: key, webhook: 'http://video.example/hidden'", "only for loopback"),
        ("name: a, secret_file: key, webhook: 'http://127.0.0.1.example/hidden'", "only for loopback"),
        ("name: a, secret_file: key, webhook: 'https://user:hidden@video.example/'", "has a login"),
        ("name: a, secret_file: key, webhook: 'https://video.example:hidden/'", "not a URL"),
        ("name: a, secret_file: key, webhook: 'https://video hidden/'", "not a URL"),
        ("name: a, secret_file: key, webhook: 'video.example/hidden'", "not a URL"),
    ],
    ids=range(17),
)
def test_invalid_target_is_refused_unquoted(open_targets, target, expected):
    with pytest.raises(InputError, match=f"dashboard.notifications.*{expected}") as error:
        open_targets(target)
    assert "hidden" not in str(error.value)


def test_duplicate_name_is_refused(open_targets):
    with pytest.raises(InputError, match="2 targets are named 'recorder'"):
        open_targets(*[f"{WEBHOOK}, secret_file: key"] * 2)
