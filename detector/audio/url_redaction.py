"""Removes secrets from the names of inputs, including mistyped URLs.

Cameras take passwords in the user info, the path and the query, and a password may contain `#`, `@`, `/` and `?`.
"""

import contextlib
import ctypes
import os
import re
from pathlib import Path
from urllib.parse import quote

REDACTED = "..."
SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,15}"
IP_HOST = r"(?:\d{1,3}(?:\.\d{1,3}){3}|\[[0-9A-Fa-f:.]+\]|localhost)(?::\d{1,5})?"
NAMED_HOST = r"[\w.-]+(?::\d{1,5})?"
HOST_END = r"(?=[/?#]|$)"
URL_PATTERNS = (
    r"://|^\W*//",
    r"^\W*(?i:r[st]{1,3}ps?|https?)\W",
    r"^\s*/?[^\s/]*:(?! ).*@",
    r"^\s*[^\s/]+@[\w.-]+[:/]",
    rf"^\s*{IP_HOST}[/?]",
    r"^\s*[\w-]+(?:\.[\w-]+)*:\d{2,5}[/?]",
    r"^\s*[^\s/]+:[^\s/]+/",
    r"[?&]\w+=",
)
# In a device's name, a colon is followed by a space or belongs to ALSA's syntax. Any other may separate a password.
ALSA_ARGUMENTS_PATTERN = (
    r"(?:^|(?<=\())(?:plug)?hw:[\w,=-]+|^\w+:(?:CARD|DEV)=[\w,=-]+$|^(?:dsnoop|sysdefault):\d(?:,\d)?$"
)
LOGIN_PATTERN = r":\S|(?i:pass(?:word|wd)?|pwd?|token|key)\s*[=:]"
ARGV_ADDRESS_FIELDS = slice(45, 47)  # arg_start and arg_end in /proc/self/stat, counted after the process name


def is_url_like(name: str) -> bool:
    """Return whether `name` is a URL, even one whose scheme is mistyped or missing."""
    return not os.path.isfile(name) and any(re.search(pattern, name) for pattern in URL_PATTERNS)


def redact_input_name(name: str) -> str:
    """Return `name` for logs and messages. Of a URL, keep only the scheme and the host, if they are unambiguous."""
    if not is_url_like(name):
        if os.path.isfile(name) or name.startswith(("/", "./", "../")):
            return name
        if re.search(LOGIN_PATTERN, re.sub(ALSA_ARGUMENTS_PATTERN, "", name)):
            return f"{REDACTED} (a login without a camera's address?)"
        # It may still be a URL such as `camera/PASSWORD/live`.
        if re.search(r"(?s)/.*@\S", name):  # the text after the `@` may be a host, or the rest of a password
            return REDACTED
        without_user_info = re.sub(r"(?s).*@(?=\S)", f"{REDACTED}@", name)
        return re.sub(r"(?s)^(\s*[^\s/]*|.*?(?=/.*=))/.*", rf"\1/{REDACTED}", without_user_info)
    match = re.fullmatch(rf"(?s)({SCHEME})://(.*)", name.strip())
    if not match:
        return f"{REDACTED} (an address)"
    scheme, remainder = match.groups()
    user_info, at_sign, location = remainder.rpartition("@")
    host = re.match(rf"{IP_HOST}{HOST_END}", location)
    if not host and not re.search(r"[/?#@]", user_info):
        # Without an `@`, `admin:1234` may be user info with the host omitted.
        host = re.match(rf"{NAMED_HOST}(?=/)" if at_sign else rf"[\w.-]+{HOST_END}", location)
    return f"{scheme}://{host[0] if host else REDACTED}"


def escape_camera_url(url: str) -> str:
    """Percent-encode the user info of `url`, as FFmpeg requires. Raises ValueError if `url` has no host."""
    scheme, _, remainder = url.strip().partition("://")
    user_info = ""
    if not re.match(rf"{IP_HOST}{HOST_END}|[\w.-]+/", remainder):
        # The password and the path may also contain an `@`.
        ip_match = re.search(rf"@{IP_HOST}{HOST_END}", remainder)
        name_matches = list(re.finditer(rf"@{NAMED_HOST}{HOST_END}", remainder))
        if host_match := ip_match or (name_matches and name_matches[-1]):
            user_info = quote(remainder[: host_match.start()], safe=":%") + "@"
            remainder = remainder[host_match.start() + 1 :]
    if not re.match(rf"(?:{IP_HOST}|{NAMED_HOST}){HOST_END}", remainder) or not remainder.isprintable():
        raise ValueError("no host can be read from it; write rtsp://USER:PASSWORD@HOST:PORT/PATH")
    return f"{scheme.lower()}://{user_info}{remainder}"


def redact_command_line(name: str) -> None:
    """Overwrite the secrets of `name` in this process's command line, which every local user can read."""
    redacted_name = redact_input_name(name)
    if redacted_name == name:
        return
    with contextlib.suppress(OSError):  # only Linux has /proc
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[ARGV_ADDRESS_FIELDS])
        if start:
            secret = os.fsencode(name)
            replacement = os.fsencode(redacted_name).ljust(len(secret))[: len(secret)]
            ctypes.memmove(start, ctypes.string_at(start, end - start).replace(secret, replacement), end - start)
