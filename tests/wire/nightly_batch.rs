//! The example program, run as a user runs it.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::{Output, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::*;

/// `cargo test` builds the examples beside the tests, unless it is told to run only one target.
pub(crate) fn example(name: &str) -> Command {
    let tests = std::env::current_exe().expect("this program");
    let path = tests.with_file_name(format!("../examples/{name}{}", std::env::consts::EXE_SUFFIX));
    assert!(path.exists(), "run `cargo build --examples` first");
    let mut command = Command::new(path);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

pub(crate) fn batch(input: impl AsRef<OsStr>, models: &[&Provider]) -> Command {
    let mut command = example("nightly_batch");
    command.arg(input).arg("--json");
    for (number, model) in (1..).zip(models) {
        command.args(["--llm", &format!("m{number}@{}", model.url("/v1/"))]);
    }
    command
}

pub(crate) fn folder(documents: usize) -> TempDir {
    let folder = tempfile::tempdir().expect("a folder");
    for number in 0..documents {
        fs::write(folder.path().join(format!("{number:02}.txt")), format!("text {number}"))
            .expect("a file");
    }
    folder
}

fn document_in(request: &Request<bytes::Bytes>) -> String {
    let body: Value = serde_json::from_slice(request.body()).expect("JSON");
    body["messages"][1]["content"].as_str().expect("the document").to_owned()
}

async fn echo() -> Provider {
    Provider::from_fn(|request| Reply::chat(&document_in(request))).await.expect("a free port")
}

fn parse(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).expect("one JSON object")
}

pub(crate) async fn report(command: &mut Command) -> Value {
    parse(&command.output().await.expect("it starts"))
}

fn column(report: &Value, field: &str) -> Value {
    report["items"].as_array().into_iter().flatten().map(|item| item[field].clone()).collect()
}

#[tokio::test]
async fn the_demonstration_says_so_and_finishes_every_document() {
    let output = example("nightly_batch").arg("--json").output().await.unwrap();
    let (report, said) = (parse(&output), String::from_utf8_lossy(&output.stderr));
    assert!(said.contains("demonstration") && said.contains("Unprotected"), "{said}");
    assert_eq!([&report["total"], &report["failed"]], [200, 0]);
    assert_ne!(report["degraded"], 0);
}

#[tokio::test]
async fn a_folder_goes_through_primary_backup_and_default() {
    let too_long = || Reply::chat_error(400, "context_length_exceeded", "Too long.");
    let primary = provider([Reply::chat(""), Reply::chat("First."), too_long()]).await;
    let backup = provider([Reply::chat("Second."), too_long()]).await;
    let input = folder(3);
    fs::write(input.path().join("03.bin"), [0xff, 0, 0x80]).unwrap();
    fs::write(input.path().join(".DS_Store"), [0]).unwrap();

    let mut command = batch(input.path(), &[&primary, &backup]);
    let report =
        report(command.args(["--concurrency", "1"]).env("LLM_KEY_2", "second-key\n")).await;
    assert_eq!(["total", "succeeded", "degraded", "failed"].map(|it| &report[it]), [4, 1, 1, 2]);
    assert_eq!(column(&report, "status"), json!(["succeeded", "degraded", "failed", "failed"]));
    assert_eq!(column(&report, "source"), json!(["m1", "m2", "default", null]));
    assert!(report["items"][3]["cause"].as_str().unwrap().contains("not UTF-8"));
    assert!(!primary.requests()[0].headers().contains_key("authorization"));
    assert_eq!(backup.requests()[0].headers()["authorization"], "Bearer second-key");
}

#[tokio::test]
async fn a_url_list_saved_on_windows_uses_mirrors_and_survives_dead_lines() {
    let site = Provider::from_fn(|request| match request.uri().path() {
        "/gone" => Reply::status(404),
        path => Reply::status(200).body(path.to_owned()),
    });
    let (site, model, scratch, (_socket, refused)) =
        (site.await.unwrap(), echo().await, folder(0), refusing());
    let [a, gone, mirror] = ["/a", "/gone", "/mirror"].map(|path| site.url(path));
    let text = format!(
        "\u{feff}# sites\r\n{a} \r\n\r\n{gone}\t{mirror}\r\n{gone}?2\r\nnonsense\r\n{refused}\r\n{a}"
    );
    let list = scratch.path().join("urls.txt");
    fs::write(&list, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();

    let report = report(&mut batch(list, &[&model])).await;
    assert_eq!(
        column(&report, "id"),
        json!([a, gone, gone.clone() + "?2", "nonsense", refused, a])
    );
    assert_eq!(column(&report, "summary"), json!(["/a", "/mirror", null, null, null, null]));
    for (index, words) in [(2, "not found"), (3, "line 6"), (4, "refused"), (5, "an earlier item")]
    {
        assert!(report["items"][index]["cause"].as_str().unwrap().contains(words), "{report}");
    }
}

#[tokio::test]
async fn a_bad_argument_is_refused_before_any_work() {
    let (model, input) = (echo().await, folder(1));
    for (extra, words) in [
        (["--llm", "no-url"], "MODEL@URL"),
        (["--llm", "m@ftp://127.0.0.1"], "must look like"),
        (["--concurrency", "0"], "--concurrency"),
        (["--max-tokens", "lots"], "--max-tokens"),
        (["--checkpoint", "no/such/folder/a.db"], "no/such/folder"),
    ] {
        let output = batch(input.path(), &[&model]).args(extra).output().await.unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
    assert!(!batch("no/such/folder", &[&model]).status().await.unwrap().success());
    assert_eq!(model.calls(), 0);
}

fn resumable(input: &Path, model: &Provider) -> Command {
    let mut command = batch(input, &[model]);
    command.args(["--concurrency", "2", "--checkpoint"]).arg(input.join("night.db"));
    command
}

/// Answers six documents, and hangs on the next two.
async fn stalling() -> Provider {
    provider(vec![Reply::chat("Early."); 6].into_iter().chain([Reply::hang()])).await
}

#[tokio::test]
async fn after_a_kill_only_what_was_in_flight_or_has_changed_is_repeated() {
    let (input, model) = (folder(10), stalling().await);
    let mut child = resumable(input.path(), &model).spawn().unwrap();
    eventually(|| model.calls() == 8).await;
    child.kill().await.unwrap();

    fs::write(input.path().join("00.txt"), "text X").unwrap();
    let model = echo().await;
    let resumed = report(&mut resumable(input.path(), &model)).await;
    assert_eq!(
        [&resumed["succeeded"], &resumed["resumed"], &resumed["spent"]["tokens"]],
        // Eleven answers, and what the two attempts that were killed had reserved.
        [10, 5, 11 * 30 + 2 * 306]
    );
    assert_eq!((model.calls(), &resumed["items"][0]["summary"]), (5, &json!("text X")));
    assert_eq!(report(&mut resumable(input.path(), &model)).await["resumed"], 0);
}

#[cfg(unix)]
#[tokio::test]
async fn ctrl_c_ends_with_a_report_and_a_run_that_resumes() {
    let (input, model) = (folder(10), stalling().await);
    let child = resumable(input.path(), &model).spawn().unwrap();
    eventually(|| model.calls() == 8).await;
    let interrupt = format!("kill -INT {}", child.id().unwrap());
    Command::new("sh").args(["-c", &interrupt]).status().await.unwrap();

    let stopped = parse(&child.wait_with_output().await.unwrap());
    assert_eq!([&stopped["total"], &stopped["succeeded"]], [10, 6]);
    assert_eq!(report(&mut resumable(input.path(), &echo().await)).await["resumed"], 6);
}

#[tokio::test]
async fn a_token_limit_is_never_passed() {
    let (input, model) = (folder(30), echo().await);
    let report = report(batch(input.path(), &[&model]).args(["--max-tokens", "700"])).await;
    assert_eq!([&report["total"], &report["succeeded"], &report["spent"]["tokens"]], [30, 14, 420]);
    assert!(report["stopped"].as_str().unwrap().contains("tokens"));
}

#[tokio::test]
async fn the_other_examples_reach_their_answers() {
    let expected = [
        ("agent", "Take an umbrella."),
        ("chat", "Oslo."),
        ("grpc", "from spare"),
        ("http_clients", "reqwest: 200"),
    ];
    let children = expected.map(|(name, words)| (example(name).spawn().unwrap(), words));
    for (child, words) in children {
        let output = child.wait_with_output().await.unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains(words),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn the_webhook_gets_the_alert_each_summary_and_the_report_once_even_across_a_kill() {
    let (input, broke) =
        (folder(3), provider([Reply::chat_error(401, "invalid_api_key", "Expired.")]).await);
    let hook = Provider::from_fn(|request| {
        match String::from_utf8_lossy(request.body()).contains("01.txt") {
            true => Reply::hang(),
            false => Reply::status(200),
        }
    });
    let (hook, backup) = (hook.await.unwrap(), echo().await);
    let posted = |words| {
        hook.requests()
            .iter()
            .filter(|it| String::from_utf8_lossy(it.body()).contains(words))
            .count()
    };
    let mut command = resumable(input.path(), &broke);
    command.args(["--llm", &format!("spare@{}", backup.url("/v1")), "--webhook", &hook.url("/")]);

    let mut child = command.spawn().unwrap();
    eventually(|| posted("01.txt") == 1 && posted("Alert") == 1).await;
    child.kill().await.unwrap();
    assert_eq!(report(&mut command).await["resumed"], 3);
    assert_eq!(["Alert", "00.txt", "01.txt", "02.txt", "3 in all"].map(posted), [1; 5]);
}
