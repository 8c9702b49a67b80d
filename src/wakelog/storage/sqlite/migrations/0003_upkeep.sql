ALTER TABLE runs ADD COLUMN expires_at INTEGER;
ALTER TABLE runs ADD COLUMN held INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN pruned INTEGER NOT NULL DEFAULT 0;

-- Its first entry is the alarm of the store's own runs.
CREATE INDEX runs_by_expiry ON runs (expires_at) WHERE expires_at IS NOT NULL AND NOT held;
CREATE INDEX parts_by_blob ON parts (blob) WHERE blob IS NOT NULL;

-- An index of the events that name a setting, a commit, a published key or a blob of evidence.
CREATE TABLE mentions (
    run INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    number INTEGER NOT NULL,
    CONSTRAINT one_mention_per_event PRIMARY KEY (run, seq)
) STRICT, WITHOUT ROWID;

CREATE INDEX mentions_by_name ON mentions (kind, name, number);

INSERT INTO mentions
SELECT run, seq, 'setting', '', 0 FROM events JOIN runs ON key = run
WHERE id = '-store' AND CAST(body AS TEXT) ->> 'type'
    IN ('store.created', 'policy.set', 'person.set', 'key.recorded');

-- Work that a prune has recorded and not yet done. The kept_ columns are JSON arrays.
CREATE TABLE erasures (
    run INTEGER NOT NULL,
    what TEXT NOT NULL,
    up_to_seq INTEGER NOT NULL,
    done_seq INTEGER NOT NULL DEFAULT 0,
    kept_seqs TEXT NOT NULL DEFAULT '[]',
    kept_parts TEXT NOT NULL DEFAULT '[]',
    CONSTRAINT one_erasure_per_class PRIMARY KEY (run, what)
) STRICT, WITHOUT ROWID;

-- Pruned runs that kept a published value which is no longer its key's latest.
CREATE TABLE outdated (run INTEGER PRIMARY KEY) STRICT;

-- Blobs that may be unused, and until when to leave them alone. The blob '*' stands for all.
CREATE TABLE claims (
    blob TEXT NOT NULL,
    holder TEXT NOT NULL,
    until REAL NOT NULL,  -- seconds since 1970, by the database's clock
    CONSTRAINT one_claim_per_holder PRIMARY KEY (blob, holder)
) STRICT, WITHOUT ROWID;

CREATE INDEX claims_by_time ON claims (until);

CREATE TABLE tombstones (
    id TEXT NOT NULL CONSTRAINT one_tombstone_per_id PRIMARY KEY,
    status TEXT NOT NULL,
    seq INTEGER NOT NULL,
    hash BLOB NOT NULL,
    prune INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- Runs that live on other platforms. They have no journal here.
CREATE TABLE tracked (
    platform TEXT NOT NULL,
    instance_id TEXT NOT NULL,
    owner TEXT NOT NULL,
    status TEXT NOT NULL,
    success_retention ANY,
    error_retention ANY,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    expires_at INTEGER,
    poll_at INTEGER,
    polls INTEGER NOT NULL,
    poll_error TEXT,
    CONSTRAINT one_row_per_instance PRIMARY KEY (platform, instance_id),
    CONSTRAINT polled_or_expiring CHECK (poll_at IS NULL OR expires_at IS NULL)
) STRICT, WITHOUT ROWID;

CREATE INDEX tracked_by_expiry ON tracked (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX tracked_by_poll ON tracked (platform, poll_at) WHERE poll_at IS NOT NULL;
