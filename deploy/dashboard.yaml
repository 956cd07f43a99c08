# The dashboard's settings. A line that starts with "# key:" shows the default; remove the "# " to change it.
# Paths are relative to this file. See docs/configuration.md.
format: 1
broker: mqtt://127.0.0.1:1883
state_dir: /var/lib/shout-dashboard

### generated:dashboard-example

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

dashboard:
  ## Any address but loopback needs accounts and `cert_file`.
  # listen: 127.0.0.1:8080
  ## How long the history is kept. Open incidents stay longer. (1 to 3660)
  # retention_days: 90
  ## An incident that nobody has taken for this long is escalated. (1 to 3600)
  # escalate_after_s: 60
  ## How long a login lasts. (0.01 to 168)
  # session_hours: 12
  ## A video link that every operator can read. It may contain `{train}`, `{carriage}`, `{microphone}`, and the
  ## incident's start as `{time}` (RFC 3339, UTC), `{unix_s}` or `{unix_ms}`.
  # camera_url:
  ## The page's address in links to incidents; by default, from `listen`.
  # public_url:
  ## A list of targets, as in `[{name: guards, apprise_file: guards.txt}]`.
  # notifications:
  ## The delay before a deaf or unreachable carriage causes a notification. (1 to 86400)
  # carriage_fault_after_s: 120
  ## The HTTPS certificate (PEM).
  # cert_file:
  ## Its key, unless `cert_file` contains it.
  # key_file:
  ## The expected carriages, loaded at the first start after a change.
  # roster_file:
  ## The expiry dates that `provision` writes.
  # expiry_file:
  ## Obsolete. Without accounts, it prevents the start.
  # password_file:

### /generated
