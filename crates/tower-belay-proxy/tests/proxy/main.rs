//! The real program, between real sockets.

mod apis;
mod budgets;
mod clients;
mod configuration;
mod connections;
mod faults;
mod forwarding;
mod guards;
mod idempotency_keys;
mod isolation;
mod limits;
mod mcp_over_http;
#[cfg(target_os = "linux")]
mod mcp_over_stdio;
mod operating;
mod ownership;
mod paths;
mod redirects;
mod reloading;
mod rescue;
mod sdk_retries;
mod server;
mod tls;
mod tools;
mod traffic;

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStderr, Command};
use tower_belay_test::{Provider, Reply};

use crate::server::Server;

const MAIN_KEY: &str = "sk-main-marker";
const SPARE_KEY: &str = "sk-spare-marker";
const TOKEN: &str = "client-token-marker";

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn belay(command: &str, config: impl AsRef<[u8]>) -> (Command, tempfile::TempDir) {
    let folder = tempfile::tempdir().expect("a folder");
    std::fs::write(folder.path().join("belay.toml"), config).expect("a file");
    let mut belay = Command::new(env!("CARGO_BIN_EXE_belay"));
    belay.args([command, "--config", "belay.toml"]).current_dir(folder.path()).kill_on_drop(true);
    belay.envs([
        ("MAIN_KEY", MAIN_KEY),
        ("SPARE_KEY", SPARE_KEY),
        ("TOKEN", TOKEN),
        ("OPENAI_API_KEY", MAIN_KEY),
    ]);
    belay.env_remove("HTTPS_PROXY").env_remove("https_proxy");
    (belay, folder)
}

struct Proxy {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
    address: String,
    main: Provider,
    spare: Provider,
}

impl Proxy {
    /// `top` goes before the tables, and `bottom` after them.
    async fn with(top: &str, bottom: &str, main: Vec<Reply>, spare: Vec<Reply>) -> Self {
        let (main, spare) = (
            Provider::new(main).await.expect("a port"),
            Provider::new(spare).await.expect("a port"),
        );
        let config = format!(
            r#"listen = "127.0.0.1:0"
            {top}
            defaults = {{ attempts = 2, timeout = "2s", first_token_timeout = "1s", idle_timeout = "700ms", breaker_failures = 3, breaker_cooldown = "2s" }}
            backends.main = {{ url = "{}", dialect = "openai", model = "big", api_key_env = "MAIN_KEY", input_price = 1, output_price = 2.5 }}
            backends.spare = {{ url = "{}", dialect = "anthropic", model = "small", api_key_env = "SPARE_KEY", call_price = 0 }}
            backends.site = {{ url = "{}", api_key_env = "MAIN_KEY", api_key_header = "x-site-key" }}
            routes.live = {{ backends = ["main", "spare"] }}
            routes.whole = {{ backends = ["main", "spare"], stream = "whole" }}
            tools.site = {{ backends = ["site"] }}
            {bottom}"#,
            main.url("/v1/"),
            spare.url("/v1"),
            main.url("/api"),
        );
        let (mut command, _folder) = belay("serve", config);
        let mut child = command
            .env("HOOK", spare.url("/hook"))
            .stderr(Stdio::piped())
            .spawn()
            .expect("it starts");
        let mut log = BufReader::new(child.stderr.take().expect("piped")).lines();
        let first = log.next_line().await.expect("text").unwrap_or_default();
        let address = first
            .split_once("listening on http://")
            .unwrap_or_else(|| panic!("{first}"))
            .1
            .to_owned();
        Self { child, log, address, main, spare }
    }

    async fn start(main: Vec<Reply>, spare: Vec<Reply>) -> Self {
        Self::with("", "", main, spare).await
    }

    fn get(&self, path: &str) -> reqwest::RequestBuilder {
        reqwest::Client::new().get(format!("http://{}{path}", self.address))
    }

    fn post(&self, path: &str, body: &Value) -> reqwest::RequestBuilder {
        reqwest::Client::new().post(format!("http://{}{path}", self.address)).json(body)
    }

    fn chat(&self, route: &str, stream: bool) -> reqwest::RequestBuilder {
        self.post(
            "/v1/chat/completions",
            &json!({ "model": route, "stream": stream, "max_tokens": 10 }),
        )
    }

    /// Sends exactly these bytes, and reads until the proxy closes.
    async fn raw(&self, request: &str) -> String {
        let (mut socket, mut reply) =
            (TcpStream::connect(&self.address).await.expect("it is up"), String::new());
        socket.write_all(request.as_bytes()).await.expect("it is reading");
        socket.read_to_string(&mut reply).await.expect("a reply");
        reply
    }
}

async fn send(request: reqwest::RequestBuilder) -> reqwest::Response {
    request.send().await.expect("a reply")
}

async fn body(response: reqwest::Response) -> String {
    response.text().await.expect("a whole body")
}

fn streamed() -> Reply {
    Reply::chat_stream().text("Os").text("lo.").finish("stop")
}

async fn eventually(condition: impl Fn() -> bool) {
    for _ in 0..4_000 {
        if condition() {
            return;
        }
        tokio::time::sleep(ms(5)).await;
    }
    panic!("it never happened");
}
