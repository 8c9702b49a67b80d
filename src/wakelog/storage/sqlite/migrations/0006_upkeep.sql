INSERT INTO mentions
SELECT run, seq, 'upkeep', CAST(body AS TEXT) ->> 'type' AS type, seq FROM runs JOIN events
ON position > key << 32 AND position < (key + 1) << 32
WHERE id = '-store' AND type IN ('backup.made', 'backup.drilled', 'seal.made');

CREATE INDEX held_runs ON runs (key) WHERE held;
