use crate::*;

const EXAMPLE: &str = include_str!("example.toml");

async fn check(config: impl AsRef<[u8]>) -> (bool, String) {
    let (mut command, _folder) = belay("check", config);
    let output = command.output().await.expect("it runs");
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    )
}

#[tokio::test]
async fn check_prints_each_chain_and_its_worst_case_however_the_file_was_saved() {
    let (valid, report) = check(EXAMPLE).await;
    assert!(valid && report.contains("smart (live streams): main -> spare"), "{report}");
    assert!(report.contains("worst case: 6 attempts, 6m 6s"), "{report}");

    let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [windows.into_bytes(), utf16, EXAMPLE.replace("/v1", "/v1/").into_bytes()] {
        assert_eq!(check(variant).await, (true, report.clone()));
    }
}

#[tokio::test]
async fn a_mistake_names_the_file_the_key_and_the_fix() {
    for (from, to, words) in [
        (
            "attempts = 3",
            "atempts = 3",
            "line 4: defaults.atempts: unknown field `atempts`, expected one of `attempts`",
        ),
        ("attempts = 3", "attempts = 0", "defaults.attempts"),
        ("\"60s\"", "60", "defaults.timeout: invalid type: integer `60`, expected a duration"),
        ("\"60s\"", "\"soon\"", "such as \"60s\""),
        ("\"60s\"", "60s", "line 5"),
        (
            "\"spare\"]",
            "\"spar\"]",
            "routes.smart.backends: there is no backend \"spar\"; add [backends.spar]",
        ),
        (
            "OPENAI_API_KEY",
            "NO_SUCH_KEY",
            "backends.main.api_key_env: the environment variable NO_SUCH_KEY is not set",
        ),
        ("OPENAI_API_KEY", MAIN_KEY, "not the secret"),
        ("api_key_env = \"OPENAI_API_KEY\"", "api_key = \"sk-marker\"", "`api_key_env`"),
        (
            "api_key_env = \"OPENAI_API_KEY\"",
            "headers = \"Authorization: Bearer sk-marker\"",
            "headers: invalid type: a string, expected",
        ),
        ("\"llamacpp\"", "\"llama\"", "`llamacpp`"),
        ("http://127.0.0.1:8081", "127.0.0.1:8081", "backends.spare.url"),
        ("127.0.0.1:8080", "0.0.0.0:8080", "client_tokens_env"),
        (
            "[routes.smart]",
            "[budget]\nmax_money = 5\n[routes.smart]",
            "backends.main: max_money needs a price",
        ),
    ] {
        let (valid, said) = check(EXAMPLE.replacen(from, to, 1)).await;
        assert!(
            !valid
                && said.contains("belay.toml")
                && said.contains(words)
                && !said.contains("marker"),
            "{said}"
        );
    }
}

#[tokio::test]
async fn check_points_out_a_claude_backup_that_would_be_asked_for_gpt() {
    for (model, is_warned) in [("", true), ("b.model = 'claude'", false)] {
        let backends =
            "a.url = 'http://127.0.0.1:1'\nb.url = 'http://127.0.0.1:2'\nb.dialect = 'anthropic'";
        let (_, report) =
            check(format!("routes.r.backends = ['a', 'b']\n[backends]\n{backends}\n{model}")).await;
        assert_eq!(report.contains("unless you set model"), is_warned, "{report}");
    }
}

#[tokio::test]
async fn check_warns_of_a_url_that_is_no_base_and_a_state_file_with_no_folder() {
    let with = |file| format!("{EXAMPLE}\n[budget]\nstate_file = '{file}'");
    assert_eq!(check(with("spend.json")).await, check(EXAMPLE).await);
    let (_, report) = check(with("~/spend.json").replacen("/v1", "/v1/chat/completions/", 1)).await;
    assert!(report.contains("take /chat/completions off its url"), "{report}");
    assert!(report.contains("budget.state_file: there is no folder"), "{report}");
}

#[tokio::test]
async fn check_points_out_a_mixed_route_that_translates_nothing() {
    for (lines, notes) in [
        ("", 0),
        ("a.dialect = 'anthropic'", 1),
        ("a.dialect = 'anthropic'\nb.speaks = ['chat']", 0),
    ] {
        let urls = "a.url = 'http://127.0.0.1:1'\nb.url = 'http://127.0.0.1:2'";
        let (_, report) =
            check(format!("routes.r.backends = ['a', 'b']\n[backends]\n{urls}\n{lines}")).await;
        assert!(report.contains("is valid"), "{report}");
        assert_eq!(
            report.matches("warning: it is no backup for messages").count(),
            notes,
            "{report}"
        );
    }
}

#[tokio::test]
async fn each_releases_configuration_is_still_accepted() {
    let compat = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/compat");
    for (release, says) in
        [("v0_1", "5 attempts, 4m 4s"), ("v0_2", "claude-*"), ("v0_3", "MCP server /tools/shop")]
    {
        let config = std::fs::read(compat.join(release).join("belay.toml")).unwrap();
        let (mut command, folder) = belay("check", config);
        std::fs::write(folder.path().join("key.txt"), MAIN_KEY).unwrap();
        command.envs([("HOOK", "http://127.0.0.1:1/hook"), ("REDIS_URL", "redis://127.0.0.1:1")]);
        let output = command.output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stdout).contains(says), "{output:?}");
    }
}
