"""Problems of the box as a whole."""

from detector.protocol.problems.code import ProblemCode


class BoxProblem(ProblemCode):
    MODEL_DEAF = (
        "model_deaf",
        "model",
        "the model fails the built-in check, or classifies only the train's phases",
        "set another model",
    )
    SETTINGS_DEAF = (
        "settings_deaf",
        "model",
        "with the detection settings in the box's own file, the built-in check detects nothing",
        "correct `detection` in the box's own file",
    )
    SETTINGS_INSENSITIVE = (
        "settings_insensitive",
        "box",
        "with the detection settings in the box's own file, the built-in check raises no alarm or misses faint cries",
        "correct `detection` in the box's own file",
    )
    LEVEL_FLOOR_TOO_HIGH = (
        "level_floor_too_high",
        "box",
        "`level_floor_dbfs` is more than 20 dB above a microphone's highest level since the start",
        "lower the floor, or raise the gain",
    )
    CRASHED = "crashed", "box", "the daemon has stopped because of an error", "read the box's log"
    INTERNAL_ERROR = (
        "internal_error",
        "box",
        "one message, stored record or periodic task failed unexpectedly, and was skipped",
        "read the box's log, and report the error",
    )
    DUPLICATE_BOX = (
        "duplicate_box",
        "box",
        "another box uses the same train and carriage",
        "give each box its own train and carriage",
    )
    DESIRED_REFUSED = (
        "desired_refused",
        "box",
        "the settings from the control room were refused",
        "read the reason in the detail, and send a corrected document",
    )
    RELOAD_REFUSED = (
        "reload_refused",
        "box",
        "the changed configuration file was rejected, and the previous settings remain in effect",
        "correct the file, and reload it again",
    )
    RESTART_NEEDED = (
        "restart_needed",
        "box",
        "the reloaded file changes a setting that is read only at start-up",
        "restart the daemon",
    )
    SELF_TEST_FAILED = (
        "self_test_failed",
        "box",
        "the last self-test failed",
        "check the part that it names, and run the test again",
    )
    CERTIFICATE_EXPIRING = (
        "certificate_expiring",
        "box",
        "a certificate of the box, or of its train's broker, expires within 30 days",
        "install a new one, and reload the daemon or restart the broker",
    )
