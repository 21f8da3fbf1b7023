PRAGMA application_id = 1397511497;
PRAGMA user_version = 1;
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, ended REAL, tenant TEXT, model TEXT, objective TEXT, outcome TEXT,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, estimated INTEGER,
    redone_tokens INTEGER, wait REAL, ttft REAL, duration REAL, request_id TEXT, adapter TEXT,
    prompt_tokens INTEGER, max_tokens INTEGER, sequences INTEGER, ttft_target REAL,
    streamed INTEGER, resumable INTEGER, in_cluster INTEGER
);
CREATE TABLE days (
    day TEXT, tenant TEXT, model TEXT, objective TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER,
    PRIMARY KEY (day, tenant, model, objective)
) WITHOUT ROWID;
CREATE TABLE listed (tenant TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO requests VALUES (1, 1709316946.5, 'search', 'chat', 'batch', 'completed',
    310, 256, 42, 0, 17, 0.25, 0.5, 2.0, 'abc', NULL, 310, 64, 1, NULL, 1, 1, 0);
INSERT INTO days VALUES ('2024-03-01', 'search', 'chat', 'batch',
    10, 4, 3, 2, 1, 5, 900, 256, 80, 17);
INSERT INTO listed VALUES ('search');
