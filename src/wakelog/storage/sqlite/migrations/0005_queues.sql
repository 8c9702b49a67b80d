ALTER TABLE runs ADD COLUMN module TEXT;
ALTER TABLE runs ADD COLUMN queue TEXT;
ALTER TABLE runs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN started_at INTEGER;
ALTER TABLE runs ADD COLUMN dequeued_at INTEGER;

UPDATE runs SET module = (
    SELECT CAST(body AS TEXT) ->> '$.workflow.module' AS named FROM events
    WHERE position > key << 32 AND position < (key + 1) << 32 AND named IS NOT NULL
    ORDER BY position DESC LIMIT 1
);

UPDATE runs SET started_at = (
    SELECT unixepoch(substr(time, 1, 19)) * 1000000 + CAST(substr(rtrim(time, 'Z') || '.000000', 21, 6) AS INTEGER)
    FROM (
        SELECT CAST(body AS TEXT) ->> 'time' AS time FROM events
        WHERE position > key << 32 AND position < (key + 1) << 32
        AND CAST(body AS TEXT) ->> 'type' = 'run.started' ORDER BY position DESC LIMIT 1
    )
);

-- What a worker asks many times a second must cost nothing for the runs that are not due.
CREATE INDEX runs_in_queue ON runs (queue, priority DESC, key)
WHERE status = 'queued' AND queue IS NOT NULL;
CREATE INDEX runs_by_wake ON runs (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX runs_by_dequeue ON runs (queue, dequeued_at) WHERE dequeued_at IS NOT NULL;
CREATE INDEX owned_runs ON runs (key) WHERE owner IS NOT NULL;
