//! What `belay mcp` adds to a call, to a start, and to memory.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use tokio::time::Instant;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::memory::mebibytes;

const CALLS: usize = 5_000;
const STARTS: usize = 50;

/// Answers at once, so that all the time is the pipes' and the proxy's.
pub(crate) fn serve() -> anyhow::Result<()> {
    let tools = json!([{ "name": "read", "annotations": { "readOnlyHint": true } }]);
    for line in io::stdin().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        let result = match request["method"] == "tools/list" {
            true => json!({ "tools": tools }),
            false => json!({ "content": [{ "type": "text", "text": "x".repeat(1_000) }] }),
        };
        let response = json!({ "jsonrpc": "2.0", "id": request["id"], "result": result });
        io::stdout().write_all(format!("{response}\n").as_bytes())?;
    }
    Ok(())
}

struct Client(Child, BufReader<ChildStdout>);

impl Client {
    fn start(belay: Option<&Path>) -> anyhow::Result<Self> {
        let server = std::env::current_exe()?;
        let mut command = Command::new(belay.unwrap_or(&server));
        belay.map(|_| command.args(["mcp", "--"]).arg(&server));
        let mut child =
            command.arg("--as-mcp-server").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("no output")?);
        let mut client = Self(child, output);
        client.ask("tools/list", "")?;
        Ok(client)
    }

    fn ask(&mut self, method: &str, tool: &str) -> anyhow::Result<()> {
        let params = format!(r#"{{"name":"{tool}","arguments":{{"path":"notes/today.md"}}}}"#);
        let mut line = format!(
            "{{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"{method}\",\"params\":{params}}}\n"
        );
        self.0.stdin.as_mut().context("no input")?.write_all(line.as_bytes())?;
        line.clear();
        self.1.read_line(&mut line)?;
        ensure!(line.contains("result") && !line.contains("isError"), "a call failed: {line}");
        Ok(())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

/// The median, in milliseconds.
fn time<T>(count: usize, mut work: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<f64> {
    let once = |_| {
        let start = Instant::now();
        work().map(|_kept| start.elapsed())
    };
    let mut times = (0..count).map(once).collect::<anyhow::Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[count / 2].as_secs_f64() * 1e3)
}

pub(crate) fn measure(belay: &Path) -> anyhow::Result<()> {
    println!("\n| MCP on stdio | Alone | Through `belay mcp` |\n|---|--:|--:|");
    let (mut alone, mut through) = (Client::start(None)?, Client::start(Some(belay))?);
    for tool in ["read", "write"] {
        let [alone, through] =
            [&mut alone, &mut through].map(|it| time(CALLS, || it.ask("tools/call", tool)));
        println!("| A {tool} | {:.3} ms | {:.3} ms |", alone?, through?);
    }
    let [alone, started] = [None, Some(belay)].map(|it| time(STARTS, || Client::start(it)));
    println!("| From the start to the first list | {:.1} ms | {:.1} ms |", alone?, started?);
    println!(
        "| `belay`'s memory, idle after those calls | | {:.1} MiB |",
        mebibytes(through.0.id(), "VmRSS")?
    );
    Ok(())
}
