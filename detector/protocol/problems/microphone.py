"""Problems of audio capture and detection."""

from detector.protocol.problems.code import ProblemCode


class MicrophoneProblem(ProblemCode):
    STALLED = "microphone_stalled", "microphone", "no audio arrives", "check the microphone's cable and its driver"
    INVALID = (
        "microphone_invalid",
        "microphone",
        "samples are NaN or infinite",
        "check the driver and the sample format",
    )
    SILENT = (
        "microphone_silent",
        "microphone",
        "nearly every sample is zero",
        "unmute the input, or check the microphone's power",
    )
    STUCK = "microphone_stuck", "microphone", "the samples are constant or repeat", "replug or replace the microphone"
    CLIPPING = "microphone_clipping", "microphone", "the input clips constantly", "lower its gain"
    QUIET = "microphone_quiet", "microphone", "the level is implausibly low", "check the gain and the capsule"
    MUFFLED = (
        "microphone_muffled",
        "microphone",
        "high frequencies are missing",
        "check whether the microphone is covered",
    )
    UNVARYING = (
        "microphone_unvarying",
        "microphone",
        "the signal is only steady hum and hiss, which suggests a failed capsule",
        "clap near the microphone, and replace it if its level does not change",
    )
    WRONG_FORMAT = (
        "microphone_wrong_format",
        "microphone",
        "the audio is not in the declared format",
        "declare the rate, the channels and the encoding that the sender uses",
    )
    NOISY = (
        "microphone_noisy",
        "input",
        "one channel gives loud noise or buzz, while another works",
        "check that channel's cable and capsule, or choose the good one with `channel`",
    )
    GAPS = (
        "microphone_gaps",
        "input",
        "audio is lost repeatedly",
        "check the network, the sender and the box's load",
    )
    SECOND_SENDER = (
        "microphone_second_sender",
        "input",
        "two senders send RTP to one input, and only the first is analysed",
        "stop the other one, or name the right one with `sender`",
    )
    UNMONITORED = (
        "microphone_unmonitored",
        "input",
        "the microphone's health check keeps failing, so a fault would not be reported",
        "read the box's log, and report the error",
    )
    OVERLOADED = (
        "overloaded",
        "input",
        "audio was dropped because analysis fell behind",
        "free the CPU, or raise microphone.calm_block_ms",
    )
    STARTING = "starting", "box", "no audio has been analysed yet", "wait a few seconds"
    DETECTION_STALLED = "detection_stalled", "box", "the detection loop has stalled", "restart the daemon"
