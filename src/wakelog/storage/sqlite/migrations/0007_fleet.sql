ALTER TABLE runs ADD COLUMN owes_parent INTEGER NOT NULL DEFAULT 0;

CREATE INDEX runs_owing_parent ON runs (key) WHERE owes_parent;
