-- Format 3. upgrade_from_2.sql gives a file of format 2 the same tables and indexes.

-- JSON documents that are all loaded at start-up, such as carriages, journals and sessions.
CREATE TABLE documents (
    kind TEXT NOT NULL, name TEXT NOT NULL, content TEXT NOT NULL, PRIMARY KEY (kind, name)
) WITHOUT ROWID;

-- One row for each event of a box, merged from all its messages.
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    train TEXT NOT NULL, carriage TEXT NOT NULL, id TEXT NOT NULL,
    at_s REAL NOT NULL,       -- the onset
    received_s REAL NOT NULL, -- of the latest message
    seq INTEGER NOT NULL, state TEXT NOT NULL, severity TEXT NOT NULL, confidence REAL NOT NULL,
    duration_s REAL NOT NULL, level_dbfs REAL, microphone TEXT NOT NULL, environment TEXT NOT NULL,
    late INTEGER NOT NULL, test INTEGER NOT NULL, quiet INTEGER NOT NULL DEFAULT 0,
    sound TEXT NOT NULL DEFAULT '', amid TEXT NOT NULL DEFAULT '', danger REAL,
    next_stop TEXT NOT NULL DEFAULT '', position TEXT NOT NULL DEFAULT '',
    box_at_s REAL,            -- the onset by the box's clock, if that clock is untrusted
    incident INTEGER,
    boot TEXT NOT NULL DEFAULT '',
    first_seq INTEGER NOT NULL DEFAULT 0,   -- the lowest seq of its messages; `seq` is the highest
    alarm_after_s REAL,                     -- from the onset until it became an alarm
    interrupted INTEGER NOT NULL DEFAULT 0, -- it ended because the audio did
    has_clock_offset INTEGER NOT NULL DEFAULT 0, -- without it, the `at_s` of an untrusted clock is an upper bound
    search_text TEXT NOT NULL DEFAULT '',   -- see search_text.py
    UNIQUE (train, carriage, id)
);
CREATE INDEX events_by_time ON events (at_s, number, duration_s, incident, search_text); -- it covers a search
CREATE INDEX events_by_train ON events (train, at_s);
CREATE INDEX events_by_incident ON events (incident) WHERE incident NOTNULL;
CREATE INDEX long_events ON events (duration_s) WHERE duration_s > 60;
CREATE INDEX test_events ON events (at_s) WHERE test;
CREATE INDEX quiet_events ON events (at_s) WHERE quiet;
CREATE INDEX late_events ON events (at_s) WHERE late;

-- Each incident's events and operator actions. Only retention removes entries, a whole incident at a time.
CREATE TABLE log (number INTEGER PRIMARY KEY, incident INTEGER NOT NULL, entry TEXT NOT NULL);
CREATE INDEX log_by_incident ON log (incident);
CREATE TRIGGER log_is_append_only BEFORE UPDATE ON log BEGIN SELECT raise(ABORT, 'the log is append-only'); END;

-- A projection of each incident's log, for searches and counts.
CREATE TABLE incidents (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    train TEXT NOT NULL, carriage TEXT NOT NULL, at_s REAL NOT NULL, duration_s REAL NOT NULL, updated_s REAL NOT NULL,
    severity TEXT NOT NULL, outbursts INTEGER NOT NULL, confidence REAL NOT NULL, danger REAL,
    microphone TEXT NOT NULL, environment TEXT NOT NULL, late INTEGER NOT NULL, box_at_s REAL,
    stage TEXT NOT NULL, shouting TEXT NOT NULL, taken_by TEXT NOT NULL, taken_after_s REAL,
    verdict TEXT, note TEXT NOT NULL, operator TEXT NOT NULL, judged_s REAL, notes TEXT NOT NULL,
    has_clock_offset INTEGER NOT NULL DEFAULT 0, search_text TEXT NOT NULL DEFAULT ''
);
CREATE INDEX incidents_by_time ON incidents (at_s);
CREATE INDEX incidents_by_train ON incidents (train, at_s);
CREATE INDEX incident_numbers_by_train ON incidents (train);
CREATE INDEX incident_numbers_by_carriage ON incidents (carriage);
CREATE INDEX long_incidents ON incidents (duration_s) WHERE duration_s > 60;
CREATE INDEX unfinished_incidents ON incidents (number) WHERE stage != 'closed' OR shouting = 'going_on';
CREATE INDEX alarm_verdicts ON incidents (at_s, train, carriage, verdict, severity) WHERE severity = 'alarm';

-- Incidents that another has absorbed. They have no row in `incidents`, and their logs name the other until they expire.
CREATE TABLE merged_incidents (number INTEGER PRIMARY KEY, at_s REAL NOT NULL);

-- The queue of webhooks and pages. A finished row loses its content, and expires with its incident.
CREATE TABLE notifications (
    number INTEGER PRIMARY KEY AUTOINCREMENT, incident INTEGER, target TEXT NOT NULL, fingerprint TEXT NOT NULL,
    event TEXT NOT NULL, state TEXT NOT NULL, at_s REAL NOT NULL, content TEXT NOT NULL
);
CREATE INDEX notifications_by_incident ON notifications (incident);
CREATE INDEX pending_notifications ON notifications (number) WHERE state = 'pending';

-- Levels and phases of the last day. Ordered by minute first, so that a whole fleet's heartbeats fall on a few pages.
CREATE TABLE samples (
    minute INTEGER NOT NULL, train TEXT NOT NULL, carriage TEXT NOT NULL, at_s REAL NOT NULL,
    phase TEXT NOT NULL, level_dbfs REAL,
    PRIMARY KEY (minute, train, carriage, at_s)
) WITHOUT ROWID;

-- Each row is valid until the carriage's next one. Rows with an empty train describe the dashboard itself.
CREATE TABLE health_changes (
    number INTEGER PRIMARY KEY,
    train TEXT NOT NULL, carriage TEXT NOT NULL, at_s REAL NOT NULL, health TEXT NOT NULL, cause TEXT NOT NULL,
    is_restart INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX health_by_carriage ON health_changes (train, carriage, at_s);
CREATE INDEX health_by_time ON health_changes (at_s);

-- Confirmed listening time, the denominator of false-alarm rates.
CREATE TABLE carriage_listening (
    day INTEGER NOT NULL, train TEXT NOT NULL, carriage TEXT NOT NULL, seconds REAL NOT NULL,
    PRIMARY KEY (day, train, carriage)
) WITHOUT ROWID;
CREATE TABLE fleet_listening (minute INTEGER PRIMARY KEY, seconds REAL NOT NULL);

-- The audit log of fleet operations and lost alerts. It never expires.
CREATE TABLE fleet_log (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    at_s REAL NOT NULL, author TEXT NOT NULL, action TEXT NOT NULL, description TEXT NOT NULL
);
CREATE TRIGGER fleet_log_is_append_only BEFORE UPDATE ON fleet_log
    BEGIN SELECT raise(ABORT, 'the log is append-only'); END;

-- Each carriage's state for a change of settings. `change` is its number in fleet_log.
CREATE TABLE change_targets (
    change INTEGER NOT NULL, train TEXT NOT NULL, carriage TEXT NOT NULL,
    replaced TEXT NOT NULL,   -- the values that a revert restores
    state TEXT NOT NULL, reason TEXT NOT NULL,
    PRIMARY KEY (change, train, carriage)
) WITHOUT ROWID;
