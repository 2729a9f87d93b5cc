//! `belay mcp` in front of a server that keeps crashing, and that has a child of its own.

use std::io::{self, BufRead};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

/// Every process of this soak's MCP side has it in its environment.
const MARK: &str = "BELAY_SOAK";

pub(crate) fn call(tool: &str, number: u32) -> Value {
    let params = json!({ "name": tool, "arguments": { "number": number } });
    json!({ "jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params })
}

pub(crate) fn response(request: &Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": request["id"], "result": { "content": [{ "type": "text", "text": "done" }] } })
}

pub(crate) fn serve() -> anyhow::Result<()> {
    let _left_behind =
        std::process::Command::new("sleep").arg("1d").stdout(Stdio::null()).spawn()?;
    for line in io::stdin().lock().lines() {
        ensure!(rand::random_range(0..100) > 0, "it has crashed");
        println!("{}", response(&serde_json::from_str(&line?)?));
    }
    Ok(())
}

pub(crate) struct Client(Child);

impl Client {
    pub(crate) fn start(belay: &Path) -> anyhow::Result<Self> {
        let mut command = Command::new(belay);
        command
            .args(["mcp", "--repeatable", "read", "--"])
            .arg(std::env::current_exe()?)
            .arg("--as-mcp-server");
        command.env(MARK, std::process::id().to_string()).kill_on_drop(true);
        Ok(Self(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?,
        ))
    }

    pub(crate) fn id(&self) -> u32 {
        self.0.id().unwrap_or_default()
    }

    /// Gives the number of calls.
    pub(crate) async fn call_until(&mut self, end: Instant) -> anyhow::Result<u32> {
        let (input, output) =
            self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).context("no pipes")?;
        let (mut lines, mut calls) = (BufReader::new(output).lines(), 0);
        while Instant::now() < end {
            calls += 1;
            let request = call(if calls % 2 == 0 { "read" } else { "write" }, calls);
            input.write_all(format!("{request}\n").as_bytes()).await?;
            let answer: Value =
                serde_json::from_str(&lines.next_line().await?.context("it has gone")?)?;
            ensure!(answer["id"] == calls, "{request} got {answer}");
            sleep(Duration::from_millis(100)).await;
        }
        Ok(calls)
    }

    pub(crate) async fn leaves_no_process(mut self) -> anyhow::Result<bool> {
        let before = marked_processes()?;
        self.0.wait().await?;
        sleep(Duration::from_secs(1)).await;
        let after = marked_processes()?;
        println!(
            "Processes of `belay mcp`: {before} at the end, and {after} once its client has left"
        );
        // Itself, and one server with its child and the guard of its tree.
        Ok((1..=4).contains(&before) && after == 0)
    }
}

fn marked_processes() -> io::Result<usize> {
    let mark = format!("{MARK}={}", std::process::id());
    let environments = std::fs::read_dir("/proc")?
        .flatten()
        .flat_map(|it| std::fs::read(it.path().join("environ")));
    Ok(environments
        .filter(|it| it.split(|byte| *byte == 0).any(|it| it == mark.as_bytes()))
        .count())
}
