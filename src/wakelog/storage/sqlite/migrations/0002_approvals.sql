-- An index of approval requests, derived from the events. `seq` is the event that made the request.
CREATE TABLE approvals (
    id TEXT NOT NULL CONSTRAINT one_request_per_id PRIMARY KEY,
    run INTEGER NOT NULL,
    call INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    is_open INTEGER NOT NULL
) STRICT;

CREATE INDEX approvals_by_call ON approvals (run, call);
CREATE INDEX open_approvals ON approvals (run, seq) WHERE is_open;
