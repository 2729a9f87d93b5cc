//! `belay mcp`, with real processes and sockets.

use tokio::process::ChildStdout;

use crate::mcp_over_http::{events, result, session};
use crate::server::provider;
use crate::*;

struct Client {
    belay: Child,
    responses: Lines<BufReader<ChildStdout>>,
}

fn belay_mcp(arguments: &[&str]) -> Command {
    let mut belay = Command::new(env!("CARGO_BIN_EXE_belay"));
    belay.arg("mcp").args(arguments).env("KEY", MAIN_KEY).kill_on_drop(true);
    belay.env_remove("HTTPS_PROXY").env_remove("https_proxy");
    belay
}

impl Client {
    fn start(arguments: &[&str]) -> Self {
        let mut command = belay_mcp(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut belay = command.spawn().expect("it starts");
        Self { responses: BufReader::new(belay.stdout.take().expect("piped")).lines(), belay }
    }

    async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        let input = self.belay.stdin.as_mut().expect("piped");
        input.write_all(format!("{message}\n").as_bytes()).await.expect("it reads");
    }

    async fn read(&mut self) -> Value {
        serde_json::from_str(&self.responses.next_line().await.expect("text").expect("a line"))
            .expect("JSON")
    }

    async fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({ "id": 1, "method": method, "params": params })).await;
        self.read().await
    }
}

fn is_alive(process: &Value) -> bool {
    std::fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|it| !it.contains(") Z"))
}

/// It gives the ids of its processes, of which one leaves its group. None heeds its input's end or SIGTERM.
const STUBBORN: &str = r#"trap '' TERM; sleep 600 & first=$!; setsid sleep 600 & read -r _
echo "{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":[$$,$first,$!]}"; wait"#;

#[tokio::test]
async fn the_whole_tree_ends_however_the_client_leaves_and_when_the_server_dies() {
    // Under `nohup`, a child would inherit that SIGHUP is ignored. It does not inherit a handler.
    let _hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()).unwrap();
    let end = async |how: &str| {
        let mut client = Client::start(&["--", "sh", "-c", STUBBORN]);
        let processes = client.ask("ping", json!({})).await["result"].as_array().unwrap().clone();
        assert!(processes.iter().all(is_alive));
        let (signal, process) = match how {
            "server" => ("KILL", processes[0].to_string()),
            _ => (how, client.belay.id().unwrap().to_string()),
        };
        match how {
            "input" => drop(client.belay.stdin.take()),
            _ => {
                _ = Command::new("sh")
                    .args(["-c", "kill -s $0 $1", signal, &process])
                    .status()
                    .await
            }
        }
        eventually(|| !processes.iter().any(is_alive)).await;
    };
    tokio::join!(end("input"), end("TERM"), end("KILL"), end("HUP"), end("server"));
}

#[tokio::test]
async fn a_mistake_on_the_command_line_is_named_and_no_key_is_repeated() {
    for (arguments, words) in [
        (&["--", "no-such-program"][..], "cannot start \"no-such-program\""),
        (&[], "--url"),
        (&["--", &format!("http://127.0.0.1:1/{MAIN_KEY}")], "after --url"),
        (&["--timeout", "5", "--", "cat"], "with its unit"),
        (&["--url", "example.org"], "--url: "),
        (&["--url", "http://127.0.0.1:1", "--api-key-env", MAIN_KEY], "not the secret"),
        (&["--status", "0.0.0.0:0", "--", "cat"], "loopback"),
    ] {
        let output = belay_mcp(arguments).stdin(Stdio::null()).output().await.unwrap();
        let told = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && told.contains(words) && !told.contains(MAIN_KEY),
            "{told}"
        );
    }
}

#[tokio::test]
async fn a_legacy_client_gets_a_session_and_its_standing_stream_on_a_remote_server() {
    let changed =
        "id: 3\ndata: {\"jsonrpc\":\"2.0\",\"method\":\"notifications/resources/updated\"}\n\n";
    let moved = Reply::status(307).header("location", "/mcp/");
    let backend =
        provider([&[moved][..], &session("one"), &[events(changed), Reply::status(405)]].concat())
            .await;
    let mut client = Client::start(&["--url", &backend.url("/mcp"), "--api-key-env", "KEY"]);
    client.ask("initialize", json!({})).await;
    client.send(json!({ "method": "notifications/initialized" })).await;
    assert_eq!(client.read().await["method"], "notifications/resources/updated");
    eventually(|| backend.calls() == 5).await;
    assert!(client.belay.wait().await.unwrap().success());

    let requests = backend.requests();
    let methods = Vec::from_iter(requests.iter().map(|it| it.method().as_str()));
    assert_eq!(methods, ["POST", "POST", "POST", "GET", "GET", "DELETE"]);
    let sent = ["mcp-session-id", "mcp-protocol-version", "last-event-id", "authorization"];
    let sent = sent.map(|it| requests[4].headers()[it].to_str().unwrap());
    assert_eq!(sent, ["one", "2025-11-25", "3", &format!("Bearer {MAIN_KEY}")]);
}

#[tokio::test]
async fn a_header_that_a_remote_server_echoes_is_blanked_only_if_it_is_a_credential() {
    let backend = provider([result(&json!(["us-east-1", "key-1234"]))]).await;
    let headers = ["--header", "X-Region: us-east-1", "--header", "X-Api-Key: key-1234"];
    let mut client = Client::start(&[&["--url", &backend.url("/mcp")], &headers[..]].concat());
    assert_eq!(client.ask("ping", json!({})).await["result"], json!(["us-east-1", "********"]));
}

#[tokio::test]
async fn a_key_that_a_remote_server_echoes_is_blanked() {
    let echo = json!({ "jsonrpc": "2.0", "id": 1, "result": { "seen": MAIN_KEY } });
    let backend = provider([result(&echo["result"]), events(&format!("data: {echo}\n\n"))]).await;
    let mut client = Client::start(&["--url", &backend.url("/mcp"), "--api-key-env", "KEY"]);
    for _ in 0..2 {
        let seen = &client.ask("ping", json!({})).await["result"]["seen"];
        assert_eq!(seen, &"*".repeat(MAIN_KEY.len()));
    }
}

#[tokio::test]
async fn a_modern_clients_arguments_are_repeated_in_headers_even_if_it_has_not_listed_the_tools() {
    let marked = |name| json!({ "x-mcp-header": name });
    let schema = json!({ "properties": { "at": { "properties": { "town": marked("Town") } }, "n": marked("N") } });
    let mismatch = json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": -32020, "message": "" } });
    let list = result(&json!({ "tools": [{ "name": "pay", "inputSchema": schema }] }));
    let backend = provider([Reply::json(400, &mismatch), list, result(&json!("paid"))]).await;
    let mut client = Client::start(&["--url", &backend.url("/mcp")]);
    let meta = json!({ "io.modelcontextprotocol/protocolVersion": "2026-07-28" });
    let arguments = json!({ "at": { "town": "Tromsø\r\nx: y" }, "n": 5 });
    let response = client
        .ask("tools/call", json!({ "name": "pay", "arguments": arguments, "_meta": meta }))
        .await;
    assert_eq!(response["result"], "paid");
    let sent = ["mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-n", "mcp-param-town"];
    let sent = sent.map(|it| backend.requests()[2].headers()[it].to_str().unwrap().to_owned());
    assert_eq!(sent, ["2026-07-28", "tools/call", "pay", "5", "=?base64?VHJvbXPDuA0KeDogeQ==?="]);
}

#[tokio::test]
async fn the_demo_rescues_a_crashed_server() {
    let output = Command::new(env!("CARGO_BIN_EXE_belay")).arg("demo").output().await.unwrap();
    let told = String::from_utf8_lossy(&output.stdout);
    assert_eq!(told.matches("\"$120\"").count(), 3, "{told}");
    assert!(told.contains("outcome of this call is unknown") && told.contains("was not run"));
}
