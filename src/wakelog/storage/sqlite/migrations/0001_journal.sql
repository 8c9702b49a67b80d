-- One row per run. Everything but the lease's deadline is derived from the run's events.
-- Times are microseconds since 1970, UTC.
CREATE TABLE runs (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL CONSTRAINT one_run_per_id UNIQUE,
    workflow TEXT NOT NULL,
    goal TEXT,
    parent TEXT,
    status TEXT NOT NULL,
    reason TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    wake_at INTEGER,
    stop_seq INTEGER,
    executed INTEGER NOT NULL DEFAULT 0,
    reused INTEGER NOT NULL DEFAULT 0,
    usd REAL NOT NULL DEFAULT 0,
    tokens INTEGER NOT NULL DEFAULT 0,
    calls INTEGER NOT NULL DEFAULT 0,
    owner TEXT,
    lease_until REAL  -- seconds since 1970, by the database's clock
) STRICT;

CREATE INDEX runs_by_status ON runs (status);
CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;

-- The journal. A quick step should dirty one page, so a small payload sits beside its event, and
-- the key is one integer, which SQLite appends without rebalancing.
CREATE TABLE events (
    position INTEGER CONSTRAINT one_event_per_position PRIMARY KEY,
    run INTEGER AS (position >> 32),
    seq INTEGER AS (position & 0xffffffff),
    body BLOB NOT NULL,
    hash BLOB NOT NULL,
    inline BLOB
) STRICT;

-- The larger pieces of a run's payloads, each stored once per run.
CREATE TABLE parts (
    run INTEGER NOT NULL,
    digest BLOB NOT NULL,
    data BLOB,
    blob TEXT,
    CONSTRAINT one_part_per_digest UNIQUE (run, digest),
    CONSTRAINT here_or_in_a_blob CHECK ((data IS NULL) <> (blob IS NULL))
) STRICT;
