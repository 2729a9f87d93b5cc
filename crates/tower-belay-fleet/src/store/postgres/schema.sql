-- One transaction. `IF NOT EXISTS` alone fails when two workers run it together.
SELECT pg_advisory_xact_lock(hashtextextended('belay schema', 0));
DO $$ BEGIN
    IF to_regclass('belay_version') IS NULL THEN
        CREATE TABLE belay_version AS SELECT 1::bigint AS version;
        -- A step's name can be a URL, too long for an index, so rows are found by its hash.
        CREATE TABLE belay_steps (
            run text NOT NULL,
            hash bytea NOT NULL,
            step text NOT NULL,
            version bigint NOT NULL,
            leased_until timestamptz NOT NULL,
            data text NOT NULL,
            PRIMARY KEY (run, hash)
        );
    END IF;
END $$;
