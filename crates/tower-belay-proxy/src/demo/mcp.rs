//! What `belay mcp` does, in front of a real process that crashes.

use std::io::{self, Write};

use anyhow::Context;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, duplex};
use tokio::process::Command;
use tower::Layer;
use tower_belay_http::mcp::{ChildServer, McpLayer, RpcMessage};

const STORY: [(&str, &str); 5] = [
    ("All is well", "balance"),
    ("The server crashes during a read", "balance"),
    ("The server crashes during a refund", "refund"),
    ("The model asks for the same refund again", "refund"),
    ("The server is back", "balance"),
];

pub(super) async fn run(out: &mut impl Write) -> anyhow::Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["demo", "--as-server"]);
    let server = McpLayer::new("bank").layer(ChildServer::start(command)?);
    let ((mut requests, input), (output, responses)) = (duplex(4_096), duplex(4_096));
    let client = async move {
        let mut responses = BufReader::new(responses).lines();
        let mut ask = async |method: &str, params: Value| {
            let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
            requests.write_all(format!("{request}\n").as_bytes()).await?;
            let response = responses.next_line().await?.context("no response")?;
            anyhow::Ok(serde_json::from_str::<Value>(&response)?)
        };
        writeln!(
            out,
            "\n`belay mcp` is in front of an MCP server that crashes at every second call.\n"
        )?;
        ask("tools/list", json!({})).await?;
        for (event, tool) in STORY {
            let response = ask("tools/call", json!({ "name": tool })).await?;
            writeln!(
                out,
                "{event}. The model reads:\n    {}",
                response["result"]["content"][0]["text"]
            )?;
        }
        anyhow::Ok(())
    };
    let (served, told) = tokio::join!(server.serve(input, output), client);
    told.and(Ok(served?))
}

pub(crate) fn serve() -> anyhow::Result<()> {
    let mut calls = 0;
    for line in io::stdin().lines() {
        let request = RpcMessage::parse(line?).context("it is not JSON-RPC")?;
        calls += u32::from(request.tool().is_some());
        let result = match calls {
            0 if request.tool().is_none() => json!({ "tools": [
                { "name": "balance", "annotations": { "readOnlyHint": true } },
                { "name": "refund" },
            ] }),
            2 => std::process::exit(1),
            _ => json!({ "content": [{ "type": "text", "text": "$120" }] }),
        };
        io::stdout().write_all(&[request.result(&result).text(), &b"\n"[..]].concat())?;
    }
    Ok(())
}
