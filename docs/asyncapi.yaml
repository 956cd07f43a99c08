asyncapi: 3.0.0
info:
  title: shout-detector
  version: "1"
  description: >-
    What a box in a carriage and the dashboard publish. Every message is JSON, and may arrive twice or out of
    order. Later releases may add fields and problem codes without raising `schema`, so ignore what you do not know.
    A field that is not required may be missing from the messages of an older box. The addresses show the default prefix.
    A message to a box may have at most 32 KiB.
defaultContentType: application/json

channels:
  shout:
    address: metro/{train}/{carriage}/shout
    parameters: &box
      train: {description: The train's name.}
      carriage: {description: The carriage's name.}
    messages:
      shout: {payload: {$ref: "#/components/schemas/shout"}}
  environment:
    address: metro/{train}/{carriage}/environment
    parameters: *box
    messages:
      environment: {payload: {$ref: "#/components/schemas/environment"}}
  status:
    address: metro/{train}/{carriage}/status
    parameters: *box
    messages:
      status: {payload: {$ref: "#/components/schemas/status"}}
  acknowledgement:
    address: metro/{train}/{carriage}/acknowledgement
    parameters: *box
    messages:
      acknowledgement: {payload: {$ref: "#/components/schemas/acknowledgement"}}
  incident:
    address: metro/{train}/{carriage}/incident
    parameters: *box
    messages:
      incident: {payload: {$ref: "#/components/schemas/incident"}}
  probe:
    address: metro/{train}/{carriage}/probe
    parameters: *box
    messages:
      probe: {payload: {$ref: "#/components/schemas/probe"}}
  replay:
    address: metro/{train}/{carriage}/replay
    parameters: *box
    messages:
      replay: {payload: {$ref: "#/components/schemas/replay"}}
  replay_result:
    address: metro/{train}/{carriage}/replay_result
    parameters: *box
    messages:
      replay_result: {payload: {$ref: "#/components/schemas/replay_result"}}
  desired:
    address: metro/{train}/{carriage}/desired
    parameters: *box
    messages:
      desired: {payload: {$ref: "#/components/schemas/desired"}}
  self_test:
    address: metro/{train}/{carriage}/self_test
    parameters: *box
    messages:
      self_test: {payload: {$ref: "#/components/schemas/self_test"}}
  onvif:
    address: metro/{train}/{carriage}/onvif-ej/RuleEngine/AudioDetector/Class/&{microphone}/shout-detector
    parameters:
      <<: *box
      microphone: {description: The microphone's name.}
    messages:
      onvif: {payload: {$ref: "#/components/schemas/onvif"}}

operations:
  shout:
    action: send
    summary: >-
      `start` the moment the vote passes; `update` when the severity rises, and every 2 s of further shouting;
      `end` after a silence, a gap in the audio or shutdown. A box that loses power sends no `end`.
    channel: {$ref: "#/channels/shout"}
    bindings: {mqtt: {qos: 1, retain: false}}
  environment:
    action: send
    summary: On each change and each new connection. It is current only while the status is online or degraded.
    channel: {$ref: "#/channels/environment"}
    bindings: {mqtt: {qos: 1, retain: true}}
  status:
    action: send
    summary: On each change, each new connection and every 10 s; also the last will.
    channel: {$ref: "#/channels/status"}
    bindings: {mqtt: {qos: 1, retain: true}}
  acknowledgement:
    action: send
    summary: Sent by the dashboard or by a train's security system when a verdict is given, changed or withdrawn.
    channel: {$ref: "#/channels/acknowledgement"}
    bindings: {mqtt: {qos: 1, retain: false}}
  incident:
    action: send
    summary: >-
      Sent by the dashboard when a field other than `revision` changes. The last message, which is the retained one,
      describes the carriage's latest open incident, or else its latest closed one. An empty payload deletes it when
      that incident expires. A change to another incident is published too, and is followed by the retained message.
      A standby dashboard may publish `new` for a taken incident; the other dashboard then publishes `taken` again.
    channel: {$ref: "#/channels/incident"}
    bindings: {mqtt: {qos: 1, retain: true}}
  probe:
    action: send
    summary: Sent by `doctor` and `bench` to try their permission to publish. Ignore it.
    channel: {$ref: "#/channels/probe"}
    bindings: {mqtt: {qos: 1, retain: false}}
  replay:
    action: receive
    summary: >-
      Asks the box to publish shout messages from its journal again, unchanged except for `replayed` and `late`. The box
      takes 10 requests at once and then one a second, from all subscribers together, and sends at most 200 messages for
      each, from the lowest number. A request that is retained, malformed or over a limit gets no response.
    channel: {$ref: "#/channels/replay"}
    bindings: {mqtt: {qos: 1, retain: false}}
  replay_result:
    action: send
    summary: >-
      The answer to each replay request that the box has taken.
    channel: {$ref: "#/channels/replay_result"}
    bindings: {mqtt: {qos: 1, retain: false}}
  desired:
    action: receive
    summary: >-
      The settings that the control room requests. Only a box with remote_control reads them.
    channel: {$ref: "#/channels/desired"}
    bindings: {mqtt: {qos: 1, retain: true}}
  self_test:
    action: receive
    summary: >-
      Asks for a self-test. The result comes in `status`.
    channel: {$ref: "#/channels/self_test"}
    bindings: {mqtt: {qos: 1, retain: false}}
  onvif:
    action: send
    summary: With mqtt.onvif on, once for each event that becomes an alarm. Tests and the events of a quiet box are left out.
    channel: {$ref: "#/channels/onvif"}
    bindings: {mqtt: {qos: 1, retain: false}}

components:
  schemas:
    time:
      type: string
      format: date-time
      pattern: '\.[0-9]{3}Z$'
    optional_time:
      type: [string, "null"]
      format: date-time
    share: {type: number, minimum: 0, maximum: 1}
    count: {type: integer, minimum: 0}
    level:
      type: [number, "null"]
      description: dB below full scale, within 200-6000 Hz; null for a dead input.
    phase: {enum: [standby, compressor, departure, cruise, arrival, unknown]}
    outcome: {enum: [passed, failed, skipped]}
    ranges:
      type: array
      description: Pairs of the first and the last number, both included.
      items: {type: array, minItems: 2, maxItems: 2, items: {$ref: "#/components/schemas/count"}}
    detection:
      type: [object, "null"]
      description: The detection settings, as configuration.md describes them.
      properties:
        threshold: {type: [number, "null"]}
        release: {type: [number, "null"]}
        vote_s: {type: [number, "null"]}
        hold_s: {type: [number, "null"]}
        alarm_threshold: {type: [number, "null"]}
        alarm_evidence_s: {type: [number, "null"]}
        level_floor_dbfs: {type: [number, "null"]}
    header:
      type: object
      required: [schema, type, train, carriage, time, boot, seq]
      properties:
        schema: {const: 1}
        type: {type: string}
        train: {type: string}
        carriage: {type: string}
        time: {$ref: "#/components/schemas/time", description: When the audio behind the message was captured.}
        boot: {type: string, description: New at each start of the daemon.}
        seq:
          type: integer
          minimum: 0
          description: Rises within a boot, over all topics, with gaps. Order by it, since the clock may step.
        box: {type: [string, "null"], description: "Identifies the device. It stays the same across restarts and upgrades."}
    shout:
      allOf: [{$ref: "#/components/schemas/header"}]
      required: [id, state, severity, confidence, level_dbfs, microphone, environment, onset, duration_s, late, test, clock_synced]
      properties:
        type: {const: shout}
        id: {type: string, description: The same in every message of one event.}
        state: {enum: [start, update, end]}
        severity: {enum: [notice, alarm], description: Never falls within an event. A start may already be an alarm.}
        confidence: {$ref: "#/components/schemas/share", description: The highest score so far.}
        duration_s: {type: number, minimum: 0, description: From the onset to the last shouting so far.}
        onset: {$ref: "#/components/schemas/time", description: When the shouting began.}
        alarm_time: {$ref: "#/components/schemas/optional_time", description: When the event became an alarm.}
        level_dbfs: {$ref: "#/components/schemas/level", description: The highest level so far.}
        microphone: {type: string, description: The loudest so far of those that heard it.}
        environment: {$ref: "#/components/schemas/phase"}
        sound: {enum: [scream, shout]}
        amid:
          type: array
          description: What else has been heard lately.
          items: {enum: [baby, singing, laughter, music, children, crowd]}
        danger:
          type: [number, "null"]
          description: The highest danger score so far, from 0 to 1. It is null when the rule does not use that score.
        scores:
          type: array
          description: The highest shout score in each half second of the last 30 s. The last one ends at `time`.
          maxItems: 60
          items: {$ref: "#/components/schemas/share"}
        next_stop: {type: [string, "null"], description: "From the train's own topic, if one is configured."}
        position:
          type: [object, "null"]
          description: From the train's own topic, if one is configured.
          required: [latitude, longitude]
          properties: {latitude: {type: number}, longitude: {type: number}}
        number:
          type: [integer, "null"]
          description: >-
            Counts the shout messages of this `boot` from 1, without gaps. It is null in the alerts of `doctor` and
            `bench`, which cannot be replayed.
        late:
          type: boolean
          description: Sent over 5 s after `time`, or by a later run of the daemon. A late alarm still needs attention.
        replayed: {type: boolean, description: Sent again because a subscriber asked for it.}
        test: {type: boolean, description: Sent on purpose; nobody shouted.}
        quiet: {type: boolean, description: "The control room has requested a quiet period, so this event should raise no alarm."}
        interrupted: {type: boolean, description: "On an `end`: the audio stopped first, so the shouting may have gone on."}
        clock_synced: {type: boolean, description: "If false, the times in this message may be far off."}
        queued_s:
          type: number
          minimum: 0
          description: >-
            At least this long passed from `time` until the box sent it. It is measured, also across restarts, if `late`
            is true and `clock_synced` is false. Otherwise it is 0.
    environment:
      allOf: [{$ref: "#/components/schemas/header"}]
      required: [state, confidence, source]
      properties:
        type: {const: environment}
        state: {$ref: "#/components/schemas/phase"}
        confidence: {$ref: "#/components/schemas/share"}
        source: {enum: [acoustic, vehicle]}
    status:
      allOf: [{$ref: "#/components/schemas/header"}]
      required: [state, problems, versions, microphones]
      properties:
        type: {const: status}
        state:
          enum: [online, degraded, stopped, lost]
          description: >-
            `stopped` means a clean shutdown. A daemon that crashes sends `lost` with the problem `crashed`. The broker
            sends `lost` for a box that has vanished. That message dates from when the box connected, so take it as it
            arrives, do not order it by `time` or `seq`, and read nothing from it but the state and the header.
        problems:
          type: array
          items:
            type: object
            required: [code, detail]
            properties:
              code: {type: string, description: Listed in problems.md.}
              detail: {type: string, description: "The cause, then the remedy."}
              group:
                enum: [microphone, input, model, delivery, box]
                description: With `microphone`, that microphone cannot hear. With `model`, the box cannot.
        versions:
          type: object
          required: [software, model]
          properties: {software: {type: string}, model: {type: string}}
        microphones:
          type: array
          description: Empty when stopped or lost.
          items:
            type: object
            required: [name, level_dbfs]
            properties:
              name: {type: string}
              level_dbfs: {$ref: "#/components/schemas/level"}
              problem: {type: [string, "null"], description: The code of what is wrong with this one.}
              detection: {$ref: "#/components/schemas/detection", description: "Its own settings, if they differ from the box's."}
        outbox:
          type: object
          properties:
            waiting: {type: integer, description: Messages that the broker has not acknowledged.}
            lost: {type: integer, description: Messages dropped from a full outbox or lost to a corrupt one in this boot.}
        journal:
          type: array
          description: The latest 24 boots that have sent shout messages, oldest first.
          items: {$ref: "#/components/schemas/span"}
        earlier_boots: {type: integer, description: How many boots the journal holds before those that are listed.}
        clock_synced: {type: boolean}
        remote_control: {type: boolean, description: Whether the box reads `desired`.}
        revision: {type: integer, description: "Of the last `desired` document that it applied, or 0."}
        refused:
          type: [object, "null"]
          description: Why the latest `desired` document was not applied.
          required: [revision, reason]
          properties:
            revision: {type: [integer, "null"], description: It is null if the document had no readable revision.}
            reason: {type: string}
        overrides:
          type: [object, "null"]
          description: The settings of the `desired` document that is in force.
          properties:
            detection: {$ref: "#/components/schemas/detection"}
            microphones: {type: object, additionalProperties: {$ref: "#/components/schemas/detection"}}
            model: {type: [string, "null"]}
        detection: {$ref: "#/components/schemas/detection", description: The effective settings.}
        model:
          type: [object, "null"]
          required: [name, sha256]
          properties:
            name: {type: string, description: The name of the file in use.}
            sha256: {type: string}
        installed_models: {type: array, items: {type: string}, description: The files in its models directory.}
        model_hashes:
          type: object
          description: The SHA-256 hash of each model that `desired` may choose, by name.
          additionalProperties: {type: string}
        quiet_until: {$ref: "#/components/schemas/optional_time", description: It is null unless the box is quiet.}
        certificate_expires:
          $ref: "#/components/schemas/optional_time"
          description: The earliest expiry among the box's certificate and its authority.
        self_test:
          type: [object, "null"]
          description: The latest self-test of this boot.
          required: [id, time, passed, model, microphone]
          properties:
            id: {type: string, description: "From the request, or `scheduled`."}
            time: {$ref: "#/components/schemas/time"}
            passed: {type: boolean}
            model: {$ref: "#/components/schemas/outcome", description: Whether the model and the settings passed.}
            microphone: {$ref: "#/components/schemas/outcome", description: Whether the microphones work.}
            event:
              type: [string, "null"]
              description: The `id` of the test alert that it sent. When that arrives, delivery works too.
            detail: {type: string}
    acknowledgement:
      type: object
      description: >-
        The dashboard sends every field. Another sender needs only `id` and `verdict`. The verdict with the latest
        `time`, or `boot` and `seq`, holds. Without them, a repetition of the last verdict is a duplicate. The dashboard
        withdraws its verdict when further shouting reopens the incident.
      required: [id, verdict]
      properties:
        schema: {const: 1}
        type: {const: acknowledgement}
        train: {type: string}
        carriage: {type: string}
        time: {$ref: "#/components/schemas/optional_time", description: When the verdict was given.}
        boot: {type: string, description: New at each start of the sender.}
        seq: {$ref: "#/components/schemas/count"}
        id: {type: string, description: The event's.}
        verdict: {enum: ["real", "false", "withdrawn"], description: "`withdrawn` takes an earlier verdict back."}
        note: {type: string}
        operator: {type: string, description: "Who gave the verdict, or empty."}
        source: {type: string, description: "Names the sender, so that it can tell its own messages from those of others."}
        incident: {type: [string, "null"], description: The dashboard's incident that the event belongs to.}
        duration_s:
          type: [number, "null"]
          description: The event's `duration_s` as the author was shown it. Without it, the verdict covers the shouting before `time`.
    incident:
      type: object
      description: The same object as in a webhook's `data` and in the HTTP API. It has no `schema` and no `type`.
      required: [id, train, carriage, stage, shouting, sound, start, verdict, url, revision, end, severity,
                 needs_attention, escalated, late, undated, next_stop, merged_into]
      properties:
        id: {type: integer, description: The incident's number on the dashboard that sent it.}
        train: {type: string}
        carriage: {type: string}
        stage: {enum: [new, taken, closed], description: "An undo, or further shouting, can take it back."}
        shouting: {enum: [going_on, ended, unknown]}
        sound: {type: [string, "null"], description: "`scream` or `shout`; null if the box does not say."}
        start: {$ref: "#/components/schemas/time", description: When the shouting began.}
        verdict: {enum: ["real", "false", null]}
        url: {type: string, description: Opens the incident on the dashboard's page.}
        revision: {type: integer, description: Grows with each entry of the incident's log.}
        end: {$ref: "#/components/schemas/optional_time", description: Null unless `shouting` is `ended`.}
        severity: {enum: [notice, alarm], description: Always `alarm` on this topic.}
        needs_attention: {type: boolean, description: "It has an alarm that no decision covers, and is not silenced."}
        escalated: {type: boolean, description: It has needed attention for longer than `escalate_after_s`.}
        late: {type: boolean, description: "All its alarms arrived late, as after a tunnel."}
        undated: {type: boolean, description: "The box's clock gave no usable time, so `start` may be far too late."}
        next_stop: {type: [string, "null"]}
        merged_into: {type: [integer, "null"], description: The `id` that has absorbed it. It is then `closed`.}
    probe:
      allOf: [{$ref: "#/components/schemas/header"}]
      properties:
        type: {const: probe}
    replay:
      type: object
      required: [boot, ranges]
      properties:
        schema: {const: 1}
        type: {const: replay}
        boot: {type: string, description: The boot whose messages are requested.}
        ranges: {$ref: "#/components/schemas/ranges", minItems: 1, maxItems: 100}
        list_earlier:
          type: boolean
          description: >-
            Asks for the boots before `boot`. If you know none of the boots in a status, send this for the oldest, with
            the range [0, 0]. A box remembers 5,000 boots. The dashboard follows 256 for each carriage, and counts older
            gaps as lost.
    replay_result:
      allOf: [{$ref: "#/components/schemas/header"}]
      required: [journal, resent, gone]
      properties:
        type: {const: replay_result}
        journal: {type: string, description: The boot that was asked about.}
        resent: {type: integer, description: How many messages the box is sending for this request.}
        gone: {$ref: "#/components/schemas/ranges", description: The numbers that the box no longer has. Do not ask again.}
        earlier:
          type: [array, "null"]
          description: Up to 100 boots before the requested one, oldest first. It is null without `list_earlier`.
          items: {$ref: "#/components/schemas/span"}
    span:
      type: object
      required: [boot, first, last]
      properties:
        boot: {type: string}
        first: {type: integer, description: "The lowest `number` that is still kept, or `last` + 1 if none is."}
        last: {type: integer, description: The highest `number` that this boot has given.}
    desired:
      type: object
      description: A key that is left out means the box's own setting. A key that is not known is refused.
      required: [revision]
      properties:
        schema: {const: 1}
        type: {const: desired}
        revision: {type: integer, minimum: 1, description: "It must be above the box's own, unless that is 2^53 - 1."}
        detection: {$ref: "#/components/schemas/detection"}
        microphones:
          type: object
          description: Detection settings for single microphones, by name. They win over `detection`.
          additionalProperties: {$ref: "#/components/schemas/detection"}
        model: {type: [string, "null"], description: A name in the box's `model_hashes`.}
        model_sha256: {type: [string, "null"], description: "The model's hash, or at least its first six digits."}
        time: {$ref: "#/components/schemas/optional_time", description: When it was sent. Quiet is measured from it.}
        quiet_until: {$ref: "#/components/schemas/optional_time", description: Quiet lasts for 12 hours at most.}
    self_test:
      type: object
      properties:
        schema: {const: 1}
        type: {const: self_test}
        id: {type: string, description: Comes back in the result.}
    onvif:
      type: object
      required: [UtcTime, Source, Data]
      properties:
        UtcTime: {$ref: "#/components/schemas/time"}
        Source:
          type: object
          required: [AudioSource, Rule]
          properties: {AudioSource: {type: string}, Rule: {type: string}}
        Data:
          type: object
          required: [Class, Score]
          properties: {Class: {const: Scream}, Score: {$ref: "#/components/schemas/share"}}
