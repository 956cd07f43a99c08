# For those who keep the system running. Shouts go to operators through the dashboard, which is far quicker.
groups:
  - name: shout-fleet
    rules:
      - alert: DashboardBlind
        expr: up{job="shout-dashboard"} == 0 or shout_fleet_broker_connected == 0 or shout_fleet_storage_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Alarms do not arrive, or are not stored; check the dashboard, its broker and its disk"}
      # One alert for each incident. A dashboard of release 0.2 exports only their count.
      - alert: AlarmUnattended
        expr: shout_fleet_escalated_incident or on (job, instance) shout_fleet_escalated_alarms > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if $labels.incident }}Train {{ $labels.train }}, carriage {{ $labels.carriage }}:
            nobody has taken incident {{ $labels.incident }}{{ else }}Nobody has taken an incident{{ end }} in time
      - alert: DashboardPublishDenied
        expr: shout_fleet_publish_denied == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Messages of the dashboard do not reach the trains; check the broker's ACL"}
      - alert: NotificationTargetFailing
        expr: shout_fleet_notification_target_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Notifications do not reach {{ $labels.target }}; read the dashboard's banner"}
      - alert: AlertsLost
        expr: increase(shout_fleet_alerts_lost_total[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Alerts never reached the shore, and their box no longer has them"}
      - alert: AlertsMissing
        expr: shout_fleet_alerts_missing > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Boxes do not send missing alerts again; check that the bridges carry requests to the trains"}
      - alert: DuplicateCarriage
        expr: shout_fleet_duplicate_carriages > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Two boxes have one train and carriage, so each hides the other's faults"}
      - alert: DashboardClockWrong
        expr: shout_fleet_clock_wrong == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The dashboard's clock disagrees with the boxes'"}
      - alert: CredentialsExpiring
        expr: shout_fleet_expiring_credentials > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A certificate or a revocation list expires within 90 days; provision and roll out again"}
      - alert: CarriageDeaf
        expr: shout_fleet_carriage_health{health="deaf"}
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Train {{ $labels.train }}, carriage {{ $labels.carriage }} cannot hear"}
      # Longer than a tunnel. A train that is switched off goes as a whole, and is not reported.
      - alert: CarriageGone
        expr: >-
          sum by (train, carriage) (shout_fleet_carriage_health{health=~"lost|silent|stopped|missing"})
          and on (train) shout_fleet_carriage_health{health=~"online|degraded|deaf"}
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Train {{ $labels.train }}, carriage {{ $labels.carriage }} is unreachable while others report"}
      - alert: FleetSilent
        expr: sum(shout_fleet_carriages{health=~"online|degraded|deaf"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "No carriage reports; check the radio link and the bridges"}
      - alert: CarriageDegraded
        expr: shout_fleet_carriage_health{health="degraded"}
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Train {{ $labels.train }}, carriage {{ $labels.carriage }} reports a problem"}
      - alert: MessagesSkipped
        expr: increase(shout_fleet_messages_skipped_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The dashboard skips messages: {{ $labels.reason }}"}
      - alert: DashboardInternalErrors
        expr: increase(shout_fleet_internal_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The dashboard skipped an item after an exception in {{ $labels.entry_point }}; read its log"}
  - name: shout-box
    rules:
      - alert: BoxNotHearing
        # The counter adds up all microphones, so each must contribute one second per second.
        expr: >-
          rate(shout_detector_audio_heard_seconds_total[2m])
          < count without (microphone) (shout_detector_level_dbfs) - 0.1
          or min without (microphone) (shout_detector_microphone_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not hear through all of its microphones"}
      - alert: BoxLosesAlerts
        expr: increase(shout_detector_messages_lost_total[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "The outbox of {{ $labels.instance }} has overflowed"}
