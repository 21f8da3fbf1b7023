PRAGMA application_id = 1397511497;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE days (
    day TEXT, tenant TEXT, model TEXT, objective TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER, weighted_tokens INTEGER DEFAULT 0, cost_nanos INTEGER DEFAULT 0,
    PRIMARY KEY (day, tenant, model, objective)
) WITHOUT ROWID;
INSERT INTO "days" VALUES('2024-03-01','search','chat','batch',1,1,0,0,0,0,310,256,42,17,478,266000);
CREATE TABLE gpu_days (
    day TEXT, model TEXT, gpu_seconds REAL, until REAL, PRIMARY KEY (day, model)
) WITHOUT ROWID
;
INSERT INTO "gpu_days" VALUES('2024-03-01','chat',1800.0,1709316946.5);
CREATE TABLE key_days (
    month TEXT, day TEXT, tenant TEXT, model TEXT, objective TEXT, key TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER, weighted_tokens INTEGER, cost_nanos INTEGER,
    PRIMARY KEY (month, tenant, key, model, objective, day)
) WITHOUT ROWID;
INSERT INTO "key_days" VALUES('2024-03','2024-03-01','search','chat','batch','ann',1,1,0,0,0,0,310,256,42,17,478,266000);
CREATE TABLE keys (tenant TEXT, key TEXT, last_used REAL, PRIMARY KEY (tenant, key)) WITHOUT ROWID;
INSERT INTO "keys" VALUES('search','ann',1709316946.5);
CREATE TABLE listed (tenant TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO "listed" VALUES('default');
INSERT INTO "listed" VALUES('search');
CREATE TABLE receipts (
    request INTEGER PRIMARY KEY, expires REAL, row_id INTEGER, row TEXT
);
INSERT INTO "receipts" VALUES(7,1709317846.5,1,'[1709316946.5,"search","chat","batch","completed",310,256,42,false,17,0.25,0.5,2.0,"abc",null,310,64,1,null,true,true,false,7,0,false,"ann","batch_1","smart",478,266000]');
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, ended REAL, tenant TEXT, model TEXT, objective TEXT, outcome TEXT,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, estimated INTEGER,
    redone_tokens INTEGER, wait REAL, ttft REAL, duration REAL, request_id TEXT, adapter TEXT,
    prompt_tokens INTEGER, max_tokens INTEGER, sequences INTEGER, ttft_target REAL,
    streamed INTEGER, resumable INTEGER, in_cluster INTEGER
, key TEXT, batch TEXT, asked_for TEXT, weighted_tokens INTEGER, cost_nanos INTEGER DEFAULT 0);
INSERT INTO "requests" VALUES(1,1709316946.5,'search','chat','batch','completed',310,256,42,0,17,0.25,0.5,2.0,'abc',NULL,310,64,1,NULL,1,1,0,'ann','batch_1','smart',478,266000);
COMMIT;
