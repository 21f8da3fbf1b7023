-- A dump of a file that the release of format 1 wrote, after retention had dropped its first rows.
PRAGMA auto_vacuum = 1;
PRAGMA journal_mode = wal;
PRAGMA application_id = 1397511497;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE days (
    day TEXT, tenant TEXT, model TEXT, objective TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER,
    PRIMARY KEY (day, tenant, model, objective)
) WITHOUT ROWID;
INSERT INTO "days" VALUES('2024-02-29','(others)','it''s big','',1,1,0,0,0,0,23,11,70,0);
INSERT INTO "days" VALUES('2024-02-29','Zoë''s','chat','batch',1,0,1,0,0,0,53,26,55,0);
INSERT INTO "days" VALUES('2024-02-29','y','chat','batch',1,0,1,0,0,0,253,0,78,0);
INSERT INTO "days" VALUES('2024-02-29','y','it''s big','',2,2,0,0,0,0,579,0,81,0);
INSERT INTO "days" VALUES('2024-02-29','y','it''s big','batch',1,1,0,0,0,0,866,0,82,0);
INSERT INTO "days" VALUES('2024-03-01','(others)','it''s big','batch',1,1,0,0,0,0,861,0,62,0);
INSERT INTO "days" VALUES('2024-03-01','Zoë''s','chat','batch',1,1,0,0,0,0,39,0,82,0);
INSERT INTO "days" VALUES('2024-03-01','Zoë''s','it''s big','batch',1,1,0,0,0,0,30,0,78,0);
INSERT INTO "days" VALUES('2024-03-01','x','chat','batch',2,1,1,0,0,0,1033,516,74,0);
INSERT INTO "days" VALUES('2024-03-01','x','it''s big','batch',1,1,0,0,0,0,529,264,88,0);
INSERT INTO "days" VALUES('2024-03-02','search','chat','',2,1,1,0,0,1,377,0,58,0);
INSERT INTO "days" VALUES('2024-03-02','search','it''s big','batch',1,1,0,0,0,0,639,0,5,0);
CREATE TABLE listed (tenant TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO "listed" VALUES('Zoë''s');
INSERT INTO "listed" VALUES('default');
INSERT INTO "listed" VALUES('search');
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, ended REAL, tenant TEXT, model TEXT, objective TEXT, outcome TEXT,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, estimated INTEGER,
    redone_tokens INTEGER, wait REAL, ttft REAL, duration REAL, request_id TEXT, adapter TEXT,
    prompt_tokens INTEGER, max_tokens INTEGER, sequences INTEGER, ttft_target REAL,
    streamed INTEGER, resumable INTEGER, in_cluster INTEGER
);
INSERT INTO "requests" VALUES(6,1709239802.5,'y','it''s big','','completed',414,0,5,0,0,0.0,0.2,1.5,'r5',NULL,414,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(7,1709254803.0,'x','chat','batch','cancelled',149,74,54,0,0,0.0,0.2,1.5,'r6',NULL,149,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(8,1709269803.5,'x','it''s big','batch','completed',529,264,88,0,0,0.0,0.2,1.5,'r7',NULL,529,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(9,1709284804.0,'Zoë''s','chat','batch','completed',39,0,82,0,0,0.0,0.2,1.5,'r8',NULL,39,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(10,1709299804.5,'y','it''s big','batch','completed',861,0,62,0,0,0.0,0.2,1.5,'r9',NULL,861,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(11,1709314805.0,'x','chat','batch','completed',884,442,20,0,0,0.0,0.2,1.5,'r10',NULL,884,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(12,1709329805.5,'Zoë''s','it''s big','batch','completed',30,0,78,0,0,0.0,0.2,1.5,'r11',NULL,30,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(13,1709344806.0,'search','it''s big','batch','completed',639,0,5,0,0,0.0,0.2,1.5,'r12',NULL,639,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(14,1709359806.5,'search','chat','','completed',327,0,53,0,0,0.0,0.2,1.5,'r13',NULL,327,NULL,1,NULL,0,0,0);
INSERT INTO "requests" VALUES(15,1709372160.0,'search','chat','','cancelled',50,0,5,1,0,0.0,NULL,0.0,'',NULL,0,NULL,1,NULL,0,0,0);
COMMIT;
