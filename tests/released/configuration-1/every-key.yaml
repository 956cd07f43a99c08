format: 1
Train: no
carriage: 01
input: USB
broker: MQTTS://box:secret@broker.example.org
metrics: off
state-dir: /data/state
model: /data/line-2.onnx
microphone: {name: roof, rate_hz: 48_000, channels: 2, sample_format: S24LE, block_ms: 20, quiet_dbfs: -90, muffled_db: -50, patience_s: 6e1}
microphones:
  - {name: front, channel: 1}
  - {name: door, input: "rtsp://192.0.2.7/stream"}
detection: {threshold: .8, release: 0.2, vote_s: 0.2, hold_s: +3, alarm_evidence_s: 4., level_floor_dbfs: -60}
mqtt:
  prefix: line4/{train}/{carriage}/
  protocol: 5
  username: box
  password_file: /data/password
  ca_file: /data/ca.pem
  cert_file: /data/box.pem
  key_file: /data/box.key
  outbox_messages: 0500
  onvif: Yes
vehicle: {speed_topic: vehicle/speed, speed_field: data.v, speed_unit: km/h, doors_topic: vehicle/doors, doors_field: any, fresh_s: 2}
dashboard: {listen: 8081, retention_days: 30, password_file: ~, cert_file: /data/page.pem, key_file: /data/page.key}
