SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.belay_steps (
    run text NOT NULL,
    hash bytea NOT NULL,
    step text NOT NULL,
    version bigint NOT NULL,
    leased_until timestamp with time zone NOT NULL,
    data text NOT NULL
);
CREATE TABLE public.belay_version (
    version bigint
);
INSERT INTO public.belay_steps VALUES ('ticket', '\x', '', 1, '-infinity', '4b57ab92131adebea6f3cc17d653fd81 {"version":1,"started":1798679985,"finished":false}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x38368b8b3cb27729613e94d0485e195020be79956cf0288aa63baef0eca44b57', 'effect/mail/15d37302bde1001c7a2213ec2d417c2f/0', 2, '-infinity', '3690bbe86917337343445d406383e7b9 {"state":{"done":{"value":{"by":"mail 1/0","result":{"told":{"id":"M","status":"succeeded","source":"mail","retry_may_help":false,"data":"sent hi"},"failure":null,"images":[]}},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"","key":null,"nonce":7753494919374100581,"spent":{"calls":1},"share":{"calls":1}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\xf048dd1d7c78c82b5e2f00859ac5e11a9e2e436eb272f31ebbe4cf1278735295', 'mail 1/0', 1, '-infinity', '456c03280ca5e9dfc27ebbde016f5dfe {"state":{"done":{"value":{"told":{"id":"M","status":"succeeded","source":"mail","retry_may_help":false,"data":"sent hi"},"failure":null,"images":[]},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"5890cc1c86732a7df96712d8156e0aa4","key":null,"nonce":7753494917387526063,"spent":{},"share":{"calls":0}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x2c79d85c2252a0faa51702bf596bcdd5089abdef27ef3d7e0b96ed5982d321c8', 'effect/mail/15d37302bde1001c7a2213ec2d417c2f/1', 2, '-infinity', 'ee0668b610e9267a6fd34d435e452b93 {"state":{"done":{"value":{"by":"mail 2/0","result":{"told":{"id":"M","status":"succeeded","source":"mail","retry_may_help":false,"data":"sent hi"},"failure":null,"images":[]}},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"","key":null,"nonce":7753494920718879677,"spent":{"calls":1},"share":{"calls":1}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x30f7c52eda974638c97e182997f9b09d3c7dc24ba5b7baaceb254d717e68d624', 'mail 2/0', 1, '-infinity', 'd344a8b7e4b463554194296dd5054dbd {"state":{"done":{"value":{"told":{"id":"M","status":"succeeded","source":"mail","retry_may_help":false,"data":"sent hi"},"failure":null,"images":[]},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"5890cc1c86732a7df96712d8156e0aa4","key":null,"nonce":7753494919293263489,"spent":{},"share":{"calls":0}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x0c6033c770b7e566a5a2eb471806d1e2a2b5d6bb39cabf0d05e04d85b5d1fbf2', 'effect/refund/A/0', 2, '-infinity', 'f294524bf08426e22d56d985d7631f6b {"state":{"done":{"value":{"by":"turn 1/0","result":{"told":{"id":"A","status":"succeeded","source":"refund","retry_may_help":false,"data":"paid then"},"failure":null,"images":[]}},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"","key":null,"nonce":7753494916683876707,"spent":{"calls":1},"share":{"calls":1}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x29e8654598406bb8adedfd22a0471381f6859accc50b20ac4d70c369c1619638', 'effect/refund/B/0', 2, '-infinity', '7d2562f056f11d537ebbcc50d76780b2 {"state":{"in_doubt":{"kind":"timeout","delivery":"possibly_executed","attempts":1,"backend":"refund","message":null,"cause":null,"stop":"outcome_unknown","limit":null,"opened_by":null,"retry_after":null,"earlier":[]}},"input":"","key":null,"nonce":7753494920497777003,"spent":{"calls":1},"share":{"calls":1}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x8042b9a84797c399d8ad32ba0bf850dcd2b8efe98200f189ecf6ba832d42a5ca', 'approval/turn 1/3/145f5ce2246f829feafab1ecfbedd23a', 1, '-infinity', 'af3d3107b656aa9be25797438660c86a {"state":{"done":{"value":{"call":{"id":"D","name":"refund","arguments":"{\"order\": \"D\", \"dollars\": 400}"},"decision":null},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"","key":null,"nonce":16802321663618704138,"spent":{},"share":{}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\xeb4dfa8e058acfc3ca49b2a7df0c466d96d21eaf7be90a788ba04ee5301e25ef', 'turn 1/0', 1, '-infinity', '172c9a57012a0ce74348fab487cb1387 {"state":{"done":{"value":{"told":{"id":"A","status":"succeeded","source":"refund","retry_may_help":false,"data":"paid then"},"failure":null,"images":[]},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"9aa933cb3a430f264b372823263ec044","key":null,"nonce":7753494916915827819,"spent":{},"share":{"calls":0}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x72d8dc01f2e93f9d780315bc211a1790f064184cb5fe03bcff6b989bb44c0eb5', 'turn 1/1', 1, '-infinity', 'e3f2cc0bde12d205bd29de66a07af549 {"state":{"done":{"value":{"told":{"id":"B","status":"in_doubt","message":"It is unknown whether this took effect. Do not call it again. Cause: refund: timed out; outcome unknown: check whether it took effect before repeating it","source":"refund","retry_may_help":false},"failure":{"kind":"timeout","delivery":"possibly_executed","attempts":1,"backend":"refund","message":null,"cause":null,"stop":"outcome_unknown","limit":null,"opened_by":null,"retry_after":null,"earlier":[]},"images":[]},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"5623df6b58e7792f5e3d68bd0dd0d96f","key":null,"nonce":7753494920260209403,"spent":{},"share":{"calls":0}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\xc55f2e05d1d98327239ab5dd7ccaac836ccf131de7978b068a7ca24e14fd55f0', 'approval/turn 1/2/3440eeb8a414f6ca4cf87c6589489c70', 2, '-infinity', '4def57e32bd6835824cf197bf2f4bd6b {"state":{"done":{"value":{"call":{"id":"C","name":"refund","arguments":"{\"order\": \"C\", \"dollars\": 300}"},"decision":{"approved":false,"note":"Too much."}},"provenance":{"source":"primary","role":"primary","quality":"full","age":null,"passed_over":[]}}},"input":"","key":null,"nonce":15361304083223668990,"spent":{},"share":{}}');
INSERT INTO public.belay_steps VALUES ('ticket', '\x97488fbab3282166738a47c2f619037228568494475d4ac107c46c02678cb728', 'charge', 1, '-infinity', '5ec602ec248efde4ed3235643f512670 {"state":{"started":{"once":false}},"input":"b6e5c4d2d440f0d1562387d39f5cba5d","key":"first key","nonce":7753494918924189095,"spent":{},"share":{}}');
INSERT INTO public.belay_steps VALUES ('finished', '\x9350872d712a127c494d7dc35e46b0bc9e62e288239708e581dfc3a1400154a4', 'pay', 2, '-infinity', '3239a7e33db5ab97012fd0be5bf6d75f {"state":{"in_doubt":{"kind":"timeout","delivery":"possibly_executed","attempts":1,"backend":null,"message":null,"cause":null,"stop":"outcome_unknown","limit":null,"opened_by":null,"retry_after":null,"earlier":[]}},"input":"12ae32cb1ec02d01eda3581b127c1fee","key":null,"nonce":14143531344635735190,"spent":{},"share":{}}');
INSERT INTO public.belay_steps VALUES ('finished', '\x', '', 2, '-infinity', 'c3362fafb94f69c0f52da1953368de25 {"version":1,"started":1798679985,"finished":true}');
INSERT INTO public.belay_version VALUES (1);
ALTER TABLE ONLY public.belay_steps
    ADD CONSTRAINT belay_steps_pkey PRIMARY KEY (run, hash);
