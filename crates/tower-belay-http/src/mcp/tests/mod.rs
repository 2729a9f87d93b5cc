//! The layer between a client and a child that are both in memory, on the paused clock.

mod guards;
mod limits;
mod passing;
mod restarts;

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, Lines, duplex};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tower::Layer;

use super::child::Process;
use super::{ChildServer, McpLayer};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The client, or one process of the server. To drop it is to die.
struct Peer {
    input: Lines<BufReader<DuplexStream>>,
    output: DuplexStream,
}

impl Peer {
    /// Also gives the far ends of its input and its output.
    fn new() -> (Self, DuplexStream, DuplexStream) {
        let ((input, far_input), (output, far_output)) = (duplex(4_096), duplex(4_096));
        (Self { input: BufReader::new(input).lines(), output }, far_input, far_output)
    }

    async fn write(&mut self, line: impl std::fmt::Display) {
        self.output.write_all(format!("{line}\n").as_bytes()).await.expect("a reader");
    }

    async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.write(message).await;
    }

    async fn line(&mut self) -> String {
        let line = timeout(secs(100_000), self.input.next_line()).await.expect("a line in time");
        line.expect("text").expect("a line before the end")
    }

    async fn read(&mut self) -> Value {
        serde_json::from_str(&self.line().await).expect("JSON")
    }

    async fn is_silent_for(&mut self, time: Duration) -> bool {
        timeout(time, self.input.next_line()).await.is_err()
    }

    async fn call(&mut self, id: u32, tool: &str, arguments: Value) {
        let params =
            json!({ "name": tool, "arguments": arguments, "_meta": { "progressToken": id } });
        self.send(json!({ "id": id, "method": "tools/call", "params": params })).await;
    }

    /// Gives the next request `result`, and returns that request.
    async fn answer(&mut self, result: Value) -> Value {
        let request = self.read().await;
        self.send(json!({ "id": request["id"], "result": result })).await;
        request
    }

    /// The next message that is not a ping. Pings are answered.
    async fn read_alive(&mut self) -> Value {
        loop {
            match self.read().await {
                ping if ping["method"] == "ping" => {
                    self.send(json!({ "id": ping["id"], "result": {} })).await
                }
                other => return other,
            }
        }
    }

    /// The words of the next response, which must be one of our own errors for the model.
    async fn error_text(&mut self) -> String {
        let response = self.read().await;
        assert_eq!(response["result"]["isError"], true, "{response}");
        response["result"]["content"][0]["text"].as_str().expect("text").into()
    }
}

struct Rig {
    client: Peer,
    server: Peer,
    started: mpsc::UnboundedReceiver<Peer>,
    serving: JoinHandle<std::io::Result<()>>,
}

fn tools() -> Value {
    let hinted = |name, hint: &str| json!({ "name": name, "annotations": { hint: true } });
    json!({ "tools": [hinted("look", "readOnlyHint"), hinted("put", "idempotentHint"), { "name": "pay" }] })
}

fn child() -> (ChildServer, mpsc::UnboundedReceiver<Peer>) {
    let (announce, started) = mpsc::unbounded_channel();
    let child = ChildServer::start_with(move || {
        let (server, input, output) = Peer::new();
        _ = announce.send(server);
        Ok(Process { input: Box::new(input), output: Box::new(output), tree: None })
    });
    (child.expect("it starts"), started)
}

impl Rig {
    async fn bare(layer: McpLayer, run: tower_belay::Run) -> Self {
        let ((child, mut started), (client, output, input)) = (child(), Peer::new());
        let serving =
            tokio::spawn(run.scope(async move { layer.layer(child).serve(input, output).await }));
        Self { client, server: started.recv().await.expect("a process"), started, serving }
    }

    async fn new(configure: impl FnOnce(McpLayer) -> McpLayer) -> Self {
        let run = tower_belay::Run::builder().build().expect("no limits");
        Self::bare(configure(McpLayer::new("shop")), run).await.set_up().await
    }

    /// Goes through the legacy handshake, and lists the tools.
    async fn set_up(mut self) -> Self {
        self.ask("initialize", json!({ "clientInfo": { "name": "first" } }), json!({})).await;
        self.client.send(json!({ "method": "notifications/initialized" })).await;
        self.server.read().await;
        self.ask("tools/list", json!({}), tools()).await;
        self
    }

    async fn ask(&mut self, method: &str, params: Value, result: Value) {
        self.client.send(json!({ "id": "asked", "method": method, "params": params })).await;
        self.server.answer(result.clone()).await;
        assert_eq!(self.client.read().await["result"], result);
    }

    /// Takes the next process through the handshake.
    async fn follow_restart(&mut self) {
        self.server = self.started.recv().await.expect("a process");
        assert_eq!(self.server.answer(json!({})).await["params"]["clientInfo"]["name"], "first");
        assert_eq!(self.server.read().await["method"], "notifications/initialized");
    }

    async fn crash(&mut self) {
        self.server = Peer::new().0;
        self.follow_restart().await;
    }

    async fn is_answered(&mut self, id: u32, tool: &str, arguments: Value) -> bool {
        self.client.call(id, tool, arguments).await;
        let answer = async {
            self.server.answer(json!({ "content": [] })).await;
            std::future::pending().await
        };
        tokio::select! { response = self.client.read() => response["result"]["isError"] != true, () = answer => false }
    }
}
