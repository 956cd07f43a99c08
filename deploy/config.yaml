# shout-detector's settings. A line that starts with "# key:" shows the default; remove the "# " to change it.
# Paths are relative to this file. See docs/configuration.md.
format: 1
broker: mqtt://127.0.0.1:1883
state_dir: /var/lib/shout-detector

### generated:box-example

## The train's name in topics; by default, the host name.
# train: T01
## The carriage's name in topics.
# carriage: 1
## A name from `shout-detector devices`, an rtsp:// or rtp:// URL, an .sdp or audio file, or `-` for raw PCM.
# input: default
## The address of `/metrics` and `/health`, or `off`.
# metrics: 127.0.0.1:9464
## An ONNX file that replaces the shipped model.
# model:
## The models that the control room may choose; by default, `models` in `state_dir`.
# models_dir:
## Lets the control room change `detection` and the model, and request quiet.
# remote_control: false
## Up to 32, as in `[{name: front, channel: 1}]`. Without this list, all channels count as one.
# microphones:

microphone:
  ## The name in messages.
  # name: main
  ## By default, the device's own, or 16000 for a pipe. (8000 to 384000)
  # rate_hz:
  ## By default, the device's own, or 1 for a pipe. (1 to 64)
  # channels:
  ## A pipe's format. (`f32le`, `float_le`, `s16_le`, `s16le`, `s24_3le`, `s24_le`, `s24le`, `s32_le`, `s32le`)
  # sample_format: s16le
  ## The scoring interval once the shout score has risen. (10 to 500)
  # block_ms: 40
  ## The interval while it is low. Longer saves CPU and adds delay. (10 to 500)
  # calm_block_ms: 160
  ## The lowest plausible level in 200-6000 Hz. (-200 to 0)
  # quiet_dbfs: -85
  ## The lowest plausible level in 1500-3400 Hz, relative to 100-800 Hz. (-200 to 0)
  # muffled_db: -45
  ## The delay before reporting a quiet, muffled or unvarying microphone. (1 to 86400)
  # patience_s: 600
  ## The authority of cameras' certificates; by default, the system's.
  # ca_file:
  ## SHA-256 fingerprints of the only camera certificates to accept.
  # cert_fingerprints:

detection:
  ## An event starts when most scores in the vote reach this. (0.001 to 0.999999)
  # threshold:
  ## The vote passes until most scores fall below this. (0.001 to 0.999999)
  # release:
  ## The vote's length. Half of it adds to the delay. (0.01 to 2)
  # vote_s:
  ## An event ends this long after the vote was last above `release`. (0.1 to 60)
  # hold_s:
  ## The evidence at which an event becomes an alarm. (0.01 to 10)
  # alarm_evidence_s:
  ## Quieter audio scores 0. It is off by default. (-200 to 0)
  # level_floor_dbfs:
  ## The danger score at which an event becomes an alarm. (0.001 to 0.999999)
  # alarm_threshold:

mqtt:
  ## The start of every topic.
  # prefix: metro/{train}/{carriage}
  ## `auto` prefers 5, under which a broker reports its limits. (`3.1.1`, `5`, `auto`)
  # protocol: auto
  ## The login at the broker.
  # username:
  ## Its password; by default, the systemd credential `mqtt-password`.
  # password_file:
  ## The broker's authority (PEM); by default, the system's.
  # ca_file:
  ## The client certificate (PEM).
  # cert_file:
  ## Its key, unless `cert_file` contains it.
  # key_file:
  ## How many undelivered messages are kept. (10 to 50000)
  # outbox_messages: 10000
  ## How many delivered messages are kept for replay. (10 to 50000)
  # journal_messages: 5000
  ## Also sends each alarm as an ONVIF-format event.
  # onvif: false

vehicle:
  ## Carries a number.
  # speed_topic:
  ## The speed's JSON key.
  # speed_field: speed
  ## The speed's unit. (`km/h`, `m/s`)
  # speed_unit: m/s
  ## Carries `true`, `1` or `open`, or `false`, `0` or `closed`.
  # doors_topic:
  ## The doors' JSON key.
  # doors_field: open
  ## How long speed and doors stay valid. (0.5 to 600)
  # fresh_s: 5
  ## Carries a name, valid for 30 minutes.
  # next_stop_topic:
  ## The stop's JSON key.
  # next_stop_field: name
  ## Carries an object in degrees, valid for 30 s.
  # position_topic:
  ## The latitude's JSON key.
  # latitude_field: latitude
  ## The longitude's JSON key.
  # longitude_field: longitude

remote_limits:
  ## Bounds for remote changes.
  # threshold: [0.1, 0.99]
  ## Bounds for remote changes.
  # release: [0.01, 0.99]
  ## Bounds for remote changes.
  # vote_s: [0.01, 0.5]
  ## Bounds for remote changes.
  # hold_s: [1, 15]
  ## Bounds for remote changes.
  # alarm_threshold: [0.1, 0.95]
  ## Bounds for remote changes.
  # alarm_evidence_s: [0.1, 8]
  ## Bounds for remote changes.
  # level_floor_dbfs: [-200, -50]
  ## The longest quiet period. (0 to 12)
  # quiet_hours: 12

self_test:
  ## Without it, the box tests itself only on request. (0.1 to 744)
  # every_hours:
  ## An output device for a tone that every microphone must hear.
  # loudspeaker:

### /generated
