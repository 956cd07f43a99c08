-- Converts format 2 to format 3. schema.sql describes each table and column.

ALTER TABLE events ADD COLUMN boot TEXT NOT NULL DEFAULT '';
ALTER TABLE events ADD COLUMN first_seq INTEGER NOT NULL DEFAULT 0;
ALTER TABLE events ADD COLUMN alarm_after_s REAL;
ALTER TABLE events ADD COLUMN interrupted INTEGER NOT NULL DEFAULT 0;
ALTER TABLE events ADD COLUMN has_clock_offset INTEGER NOT NULL DEFAULT 0;
ALTER TABLE events ADD COLUMN search_text TEXT NOT NULL DEFAULT '';
ALTER TABLE incidents ADD COLUMN has_clock_offset INTEGER NOT NULL DEFAULT 0;
ALTER TABLE incidents ADD COLUMN search_text TEXT NOT NULL DEFAULT '';
DROP INDEX events_by_time;
CREATE INDEX events_by_time ON events (at_s, number, duration_s, incident, search_text);
CREATE INDEX incident_numbers_by_train ON incidents (train);
CREATE INDEX incident_numbers_by_carriage ON incidents (carriage);
CREATE TABLE merged_incidents (number INTEGER PRIMARY KEY, at_s REAL NOT NULL);
CREATE TABLE notifications (
    number INTEGER PRIMARY KEY AUTOINCREMENT, incident INTEGER, target TEXT NOT NULL, fingerprint TEXT NOT NULL,
    event TEXT NOT NULL, state TEXT NOT NULL, at_s REAL NOT NULL, content TEXT NOT NULL
);
CREATE INDEX notifications_by_incident ON notifications (incident);
CREATE INDEX pending_notifications ON notifications (number) WHERE state = 'pending';

-- A verdict that has arrived before its event becomes a list of log entries. Its name is TRAIN/CARRIAGE/ID.
UPDATE documents SET content = json_object('entries', json_array(json_set(
    content, '$.kind', 'acknowledged', '$.at_s', CAST(strftime('%s') AS REAL),
    '$.event_id', substr(name, instr(name, '/') + instr(substr(name, instr(name, '/') + 1), '/') + 1)
))) WHERE kind = 'early_verdict' AND typeof(content) = 'text' AND json_valid(content);
