BEGIN TRANSACTION;
CREATE TABLE audits (
    ticket INTEGER PRIMARY KEY AUTOINCREMENT, verifier TEXT, evidence TEXT, alpha REAL, class TEXT,
    opened REAL, outcome TEXT, counted INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "audits" VALUES(1,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1.79888122575166940686e+09,'NO',1);
INSERT INTO "audits" VALUES(2,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1798881225.75175,'NO',1);
INSERT INTO "audits" VALUES(3,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1.7988812257517552375e+09,'NO',1);
INSERT INTO "audits" VALUES(4,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1.79888122575175786023e+09,'NO',1);
INSERT INTO "audits" VALUES(5,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1.79888122575175976756e+09,'NO',1);
INSERT INTO "audits" VALUES(6,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1.79888122575176191328e+09,'NO',1);
INSERT INTO "audits" VALUES(7,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1.79888122575176405901e+09,'NO',1);
INSERT INTO "audits" VALUES(8,'verifier','bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1.79888122575176739696e+09,'NO',1);
CREATE TABLE certificates (id TEXT PRIMARY KEY, content TEXT NOT NULL, first_seen REAL NOT NULL);
INSERT INTO "certificates" VALUES('4c2ac8820aa5e62d','{"format_version":1,"task":"passage-question","method":"NF4","base_model":"google/flan-t5-base","answer_tokens":{"YES":"yes","NO":"no"},"alpha":{"0.01":{"class_conditional":{"tau_yes":0.26106844560685344,"tau_no":null,"cov_yes_pct":91.6578,"cov_no_pct":0.0,"cp_yes_pct":0.9022,"escalate_all_yes":false,"tested_yes":935,"served_yes":857,"disagreements_yes":3,"cp_no_pct":100.0,"escalate_all_no":true,"tested_no":395,"served_no":0,"disagreements_no":0}},"0.05":{"class_conditional":{"tau_yes":0.0,"tau_no":0.04819408829399815,"cov_yes_pct":100.0,"cov_no_pct":96.962,"cp_yes_pct":3.591,"escalate_all_yes":false,"tested_yes":935,"served_yes":935,"disagreements_yes":24,"cp_no_pct":4.7092,"escalate_all_no":false,"tested_no":395,"served_no":383,"disagreements_no":11}},"0.10":{"class_conditional":{"tau_yes":0.0,"tau_no":0.0,"cov_yes_pct":100.0,"cov_no_pct":100.0,"cp_yes_pct":3.591,"escalate_all_yes":false,"tested_yes":935,"served_yes":935,"disagreements_yes":24,"cp_no_pct":5.4855,"escalate_all_no":false,"tested_no":395,"served_no":395,"disagreements_no":14}}},"calibration":{"delta":0.1,"seed":2613656500593488,"rows":1476,"rows_digest":"9491b53486350b9e28ea3cd0047af1926804f6e71037da52f5a5f1fd325f387d","group_column":"title","rows_recorded":1755,"rows_excluded":7,"guarantee_over":"groups"},"fingerprint":{"stand_in":{"weights":"c12b237f83db49f6687cd7aef15da599586f6288137dbed2cbb2bf6cf386ade9","tokenizer":"6f91c47a77957740ff1b55710898c10460bc2e9ed0741b78cf05aeca4cefe7ad","quantization":"nf4","dtype":"float32","template":"900e85eea7259621e5ebde44c0683bc802ff0524eb8458a42272352e060ccd8c","answer_ids":[4273,150],"probes":[-1.95417,-3.71785,-1.9699,-2.7381,-1.68334,-2.24489,-2.11241,-3.88177,-3.12449,-3.34943,-3.40805,-3.21122,-3.56489,-1.98934,-2.56126,-2.12498]},"reference":{"weights":"c12b237f83db49f6687cd7aef15da599586f6288137dbed2cbb2bf6cf386ade9","tokenizer":"6f91c47a77957740ff1b55710898c10460bc2e9ed0741b78cf05aeca4cefe7ad","quantization":"none","dtype":"float32","template":"900e85eea7259621e5ebde44c0683bc802ff0524eb8458a42272352e060ccd8c","answer_ids":[4273,150],"probes":[-2.12841,-3.83201,-2.32373,-2.7992,-1.90889,-2.40746,-2.05914,-4.06215,-3.17685,-3.73166,-3.16449,-3.56564,-3.36077,-2.06049,-2.52378,-2.22731]}},"stand_in_model":"google/flan-t5-base","margin_definition":"abs(logit(YES) - logit(NO)) at the answer position"}',1.79888122575028443338e+09);
CREATE TABLE in_force (verifier TEXT, task TEXT, id TEXT, configured_id TEXT, PRIMARY KEY (verifier, task));
INSERT INTO "in_force" VALUES('verifier','passage-question','4c2ac8820aa5e62d',NULL);
CREATE TABLE monitors (
    evidence TEXT, alpha REAL, class TEXT, alarmed INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (evidence, alpha, class)
);
INSERT INTO "monitors" VALUES('bcfa86e1feefea9c5891faaf711f6c34d4106b3fb516c493d5b990cdd123cdaf',0.05,'YES',1,'{"alpha": 0.05, "audits": 8, "disagreements": 8, "stakes": [0.014007175888796422, 0.031052572118208055, 0.12564730822623896, 1.0898397703809468, 19.500775842836294, 299.207415784218], "alarmed": true}');
CREATE INDEX uncounted ON audits (verifier, counted);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('audits',8);
COMMIT;
PRAGMA user_version = 1;
