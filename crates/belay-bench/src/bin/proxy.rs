//! The latency and memory that `belay` adds, beside nginx as a plain reverse proxy. Needs Linux.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::json;
use tokio::time::Instant;

const ROUNDS: usize = 40;
const REQUESTS_IN_A_ROUND: usize = 500;
const STREAMS: usize = 1_000;

fn main() -> anyhow::Result<()> {
    rlimit::increase_nofile_limit(1 << 16)?;
    let (backend, folder) = (backend()?, tempfile::tempdir()?);
    let (nginx, belay) =
        (Server::nginx(backend, folder.path(), true)?, Server::belay(backend, folder.path())?);
    let untuned = Server::nginx(backend, folder.path(), false)?;
    println!("idle memory: {:.1} MiB", belay.mebibytes()?);

    let mut clients = [
        Client::to(backend)?,
        Client::to(nginx.address)?,
        Client::to(untuned.address)?,
        Client::to(belay.address)?,
    ];
    let (question, mut samples) = (request(false), [const { Vec::new() }; 4]);
    for _ in 0..ROUNDS {
        for (client, samples) in clients.iter_mut().zip(&mut samples) {
            for _ in 0..REQUESTS_IN_A_ROUND {
                let start = Instant::now();
                ensure!(client.ask(&question)?.starts_with("HTTP/1.1 200"), "a request failed");
                samples.push(start.elapsed());
            }
        }
    }
    let [direct, tuned, untuned, ours] = samples.map(|mut samples| {
        samples.sort();
        samples[samples.len() / 2].as_secs_f64() * 1e6
    });
    println!("median: direct {direct:.0} µs; belay adds {:.0} µs", ours - direct);
    for (name, nginx) in [("with upstream keep-alive", tuned), ("with only proxy_pass", untuned)] {
        println!(
            "  nginx {name} adds {:.0} µs; belay adds {:.2} times that",
            nginx - direct,
            (ours - direct) / (nginx - direct)
        );
    }

    let open = |_| {
        let mut client = Client::to(belay.address)?;
        ensure!(client.ask(&request(true))?.starts_with("HTTP/1.1 200"), "a stream failed");
        Ok(client)
    };
    let streams = (0..STREAMS).map(open).collect::<anyhow::Result<Vec<_>>>()?;
    println!("with {} live streams open: {:.1} MiB", streams.len(), belay.mebibytes()?);
    Ok(())
}

/// A chat request of about 1 KiB.
fn request(stream: bool) -> String {
    let messages = json!([{ "role": "user", "content": "Summarise this. ".repeat(60) }]);
    let body =
        json!({ "model": "smart", "messages": messages, "max_tokens": 200, "stream": stream })
            .to_string();
    let head =
        "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json";
    format!(
        "{head}\r\nauthorization: Bearer unused\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Answers at once. A stream gets one event, and then stays open.
fn backend() -> anyhow::Result<SocketAddr> {
    let choice = json!({ "index": 0, "message": { "role": "assistant", "content": "A summary. ".repeat(40) }, "finish_reason": "stop" });
    let usage = json!({ "prompt_tokens": 250, "completion_tokens": 120, "total_tokens": 370 });
    let body = json!({ "id": "1", "object": "chat.completion", "model": "big", "choices": [choice], "usage": usage }).to_string();
    let whole = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let stream = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"A\"}}]}\n\n";

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    // Threads are started ahead, so that a new connection costs only what it must.
    for _ in 0..STREAMS + 32 {
        let (listener, whole) = (listener.try_clone()?, whole.clone());
        std::thread::spawn(move || {
            for mut peer in listener.incoming().flatten().map(|it| Client(BufReader::new(it))) {
                while let Ok(request) = peer.read() {
                    let reply = if request.contains("\"stream\":true") { stream } else { &whole };
                    _ = peer.0.get_mut().write_all(reply.as_bytes());
                }
            }
        });
    }
    Ok(address)
}

/// Just enough HTTP, so that neither end adds much to what is measured.
struct Client(BufReader<TcpStream>);

impl Client {
    fn to(address: SocketAddr) -> anyhow::Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        Ok(Self(BufReader::new(socket)))
    }

    fn ask(&mut self, request: &str) -> anyhow::Result<String> {
        self.0.get_mut().write_all(request.as_bytes())?;
        self.read()
    }

    fn read(&mut self) -> anyhow::Result<String> {
        let mut message = String::new();
        while !message.ends_with("\r\n\r\n") {
            ensure!(self.0.read_line(&mut message)? > 0, "the connection closed");
        }
        let header = message
            .lines()
            .filter_map(|line| line.split_once(": "))
            .find(|it| it.0.eq_ignore_ascii_case("content-length"));
        let length = header.map_or(Ok(0), |(_, length)| length.parse())?;
        self.0.by_ref().take(length).read_to_string(&mut message)?;
        Ok(message)
    }
}

struct Server {
    process: Child,
    address: SocketAddr,
}

impl Server {
    fn nginx(backend: SocketAddr, folder: &Path, keeps_alive: bool) -> anyhow::Result<Self> {
        let pass = match keeps_alive {
            true => "http://model; proxy_http_version 1.1; proxy_set_header Connection ''".into(),
            false => format!("http://{backend}"),
        };
        Self::start(Command::new("nginx").arg("-c"), folder, |address| {
            format!(
                "daemon off; master_process off; pid {}/pid; error_log stderr; events {{}}
                 http {{ access_log off; keepalive_requests 1000000;
                   upstream model {{ server {backend}; keepalive 16; keepalive_requests 1000000; }}
                   server {{ listen {address}; location / {{ proxy_pass {pass}; }} }} }}",
                folder.display()
            )
        })
        .context("nginx must be on the path")
    }

    fn belay(backend: SocketAddr, folder: &Path) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?.with_file_name("belay"));
        command
            .args(["serve", "--config"])
            .env("KEY", "sk-0123456789abcdefghijklmnopqrstuvwxyz")
            .stderr(Stdio::null());
        Self::start(&mut command, folder, |address| {
            let backend = format!("{{ url = 'http://{backend}/v1', dialect = 'openai', model = 'big', api_key_env = 'KEY' }}");
            format!("listen = '{address}'\nbackends.main = {backend}\nbackends.spare = {backend}\nroutes.smart.backends = ['main', 'spare']")
        })
        .context("build it first: cargo build --release --bin belay -p tower-belay-proxy")
    }

    fn start(
        command: &mut Command,
        folder: &Path,
        config: impl Fn(SocketAddr) -> String,
    ) -> anyhow::Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let file = folder.join(address.port().to_string());
        fs::write(&file, config(address))?;
        let mut server = Self { process: command.arg(file).spawn()?, address };
        while TcpStream::connect(address).is_err() {
            ensure!(server.process.try_wait()?.is_none(), "it stopped");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }

    fn mebibytes(&self) -> anyhow::Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        Ok(resident.context("no VmRSS")?.parse::<f64>()? / 1_024.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
