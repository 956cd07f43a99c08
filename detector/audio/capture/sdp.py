"""Selects the microphone's section of a session description (SDP)."""

import re


def split_sections(sdp: str) -> list[str]:
    """Return the session-level lines, followed by each media section."""
    return re.split(r"(?m)^(?=m=)", sdp)


def is_output_section(section: str) -> bool:
    """Return whether `section` is inactive, or is marked as ONVIF marks the track to a camera's loudspeaker."""
    return re.search(r"(?mi)^a=(sendonly|inactive)\s*$", section) is not None


def hide_talkback_tracks(sdp: str) -> str:
    """Give talkback tracks a media type that FFmpeg skips, without changing the length of `sdp`.

    Some servers mark their only audio track as `sendonly`, so it is kept.
    """
    sections = split_sections(sdp)
    if all(is_output_section(section) for section in sections if section.startswith("m=audio")):
        return sdp
    return "".join(
        section.replace("m=audio", "m=other", 1) if is_output_section(section) else section for section in sections
    )
