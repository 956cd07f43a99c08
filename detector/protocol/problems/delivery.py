"""Problems in delivering alerts to the broker."""

from detector.protocol.problems.code import ProblemCode


class DeliveryProblem(ProblemCode):
    BROKER_UNREACHABLE = (
        "broker_unreachable",
        "delivery",
        "the broker is down, unreachable or rejecting the connection, so alerts wait in the outbox",
        "read the cause in the log",
    )
    CONNECTION_UNSTABLE = (
        "connection_unstable",
        "delivery",
        "each connection to the broker is lost within seconds, so alerts are delayed",
        "check the network, and that no other client uses this box's certificate",
    )
    BRIDGE_MISMATCH = (
        "bridge_mismatch",
        "delivery",
        "the bridge or the certificates are for another train, so alerts never reach the shore",
        "use the certificates' train name in `train` and in bridge.conf",
    )
    BRIDGE_DOWN = (
        "bridge_down",
        "delivery",
        "the train's bridge has not been connected to the shore for ten minutes",
        "check the radio and bridge.conf",
    )
    BROKER_LIMITED = (
        "broker_limited",
        "delivery",
        "the broker does not support QoS 1 or retained messages, so alerts or state can be lost",
        "set its max_qos to 1 or more, and retain_available to true",
    )
    PUBLISH_DENIED = (
        "publish_denied",
        "delivery",
        "the broker rejects a topic, so its alerts wait in the outbox",
        "check its ACL",
    )
    SUBSCRIPTION_DENIED = (
        "subscription_denied",
        "delivery",
        "the broker denies a subscription to a topic",
        "check its ACL",
    )
    OUTBOX_UNWRITABLE = (
        "outbox_unwritable",
        "delivery",
        "the disk is full or read-only, or another daemon uses the outbox",
        "alerts wait in memory only; give this daemon a writable state_dir of its own",
    )
    OUTBOX_CORRUPT = (
        "outbox_corrupt",
        "delivery",
        "the outbox was corrupt, and only its readable messages are delivered",
        "check the disk",
    )
    OUTBOX_OVERFLOW = (
        "outbox_overflow",
        "delivery",
        "the outbox was full, and messages were dropped",
        "raise mqtt.outbox_messages",
    )
    OUTPUT_BLOCKED = "output_blocked", "delivery", "nothing reads standard output", "read it, or set a broker"
