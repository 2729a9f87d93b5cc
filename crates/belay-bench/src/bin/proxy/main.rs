//! The processor time and memory that `belay` takes, beside nginx as a plain proxy. Needs Linux.

mod backend;
mod checking;
mod isolation;
mod mcp;
#[path = "../../memory.rs"]
mod memory;
mod peer;
mod requests;
mod server;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use clap::Parser;
use serde_json::json;

use crate::peer::Peer;
use crate::requests::{chat, code_prompt, request};
use crate::server::Server;

const ROUNDS: usize = 15;
const STREAMS: usize = 1_000;

#[derive(Parser)]
struct Args {
    /// The program to measure. Default: the `belay` beside this one.
    #[arg(long, value_name = "FILE")]
    belay: Option<PathBuf>,
    /// Measures only the processor time of the work whose name has these words, or with `flood`
    /// only what a quiet client sees, with `check` only the checking of answers, or with `mcp` only `belay mcp`.
    only: Option<String>,
    #[arg(long, hide = true)]
    as_mcp_server: bool,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if args.as_mcp_server {
        return mcp::serve();
    }
    rlimit::increase_nofile_limit(1 << 16)?;
    let program = args.belay.unwrap_or(std::env::current_exe()?.with_file_name("belay"));
    if args.only.as_deref() == Some("mcp") {
        return mcp::measure(&program);
    }
    let (backend, folder) = (backend::start(None)?, tempfile::tempdir()?);
    let belay = |access_log: bool| {
        Server::belay(&program, backend, folder.path(), &format!("access_log = {access_log}"))
    };
    cost(
        &[Server::nginx(backend, folder.path())?, belay(false)?, belay(true)?],
        args.only.as_deref().unwrap_or_default(),
    )?;
    if args.only.as_deref().is_none_or(|it| it == "check") {
        checking::measure(&belay(false)?)?;
    }
    if args.only.is_none() {
        memory(&|| belay(false))?;
        mcp::measure(&program)?;
    }
    if args.only.is_none_or(|it| it == "flood") {
        isolation::measure(&program, folder.path())?;
    }
    Ok(())
}

fn cost(servers: &[Server; 3], only: &str) -> anyhow::Result<()> {
    let small = chat(&["Summarise this. ".repeat(60)], false);
    let work = [
        ("a 1 KiB prompt", request("answer", &small), 1_000),
        ("a 400 KiB prompt of code", request("answer", &code_prompt()), 100),
        ("a stream of 500 tokens", request("tokens", &chat(&["Count.".into()], true)), 2),
        ("the same tokens in one burst", request("burst", &chat(&["Count.".into()], true)), 20),
        ("1 MiB of embeddings", request("embeddings", &small), 40),
    ];
    println!(
        "| Processor time for | nginx | belay | times nginx | the access log adds |\n|---|--:|--:|--:|--:|"
    );
    for (name, request, count) in work.iter().filter(|(name, ..)| name.contains(only)) {
        let [nginx, belay, logging] =
            median_micros(servers.each_ref().map(|it| (it, &request[..])), *count)?;
        println!(
            "| {name} | {nginx:.0} µs | {belay:.0} µs | {:.2} | {:.0}% |",
            belay / nginx,
            100.0 * (logging / belay - 1.0)
        );
    }
    Ok(())
}

/// Each server's processor time for its request. They take turns, so that a noisy moment falls on all.
fn median_micros(sides: [(&Server, &[u8]); 3], count: u32) -> anyhow::Result<[f64; 3]> {
    let mut samples = [const { Vec::new() }; 3];
    for side in (0..3 * ROUNDS).map(|round| round % 3) {
        let (server, request) = sides[side];
        let (mut client, before) = (Peer::to(server.address)?, server.cpu_micros()?);
        for _ in 0..count {
            ensure!(client.ask(request)? == 200, "a request failed");
        }
        samples[side].push((server.cpu_micros()? - before) / f64::from(count));
    }
    Ok(samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    }))
}

fn memory(belay: &dyn Fn() -> anyhow::Result<Server>) -> anyhow::Result<()> {
    println!("\n| Peak memory with | MiB | Statuses |\n|---|--:|---|");
    let row = |name: &str, load: &dyn Fn(SocketAddr) -> anyhow::Result<Vec<u16>>| {
        let server = belay()?;
        let mut statuses = load(server.address)?;
        statuses.sort_unstable();
        let counts = statuses.chunk_by(u16::eq).map(|same| format!("{} × {}", same.len(), same[0]));
        println!(
            "| {name} | {:.0} | {} |",
            server.mebibytes("VmHWM")?,
            counts.collect::<Vec<_>>().join(", ")
        );
        anyhow::Ok(())
    };
    let small = request("answer", &chat(&["Hello.".into()], false));
    row("one small request", &|address| Ok(vec![Peer::to(address)?.ask(&small)?]))?;
    row("1,000 live streams open", &|address| {
        let open = |_| {
            let mut client = Peer::to(address)?;
            client.write(&request("open", &chat(&["Hello.".into()], true)))?;
            anyhow::Ok((client.read_head()?[9..12].parse::<u16>()?, client))
        };
        let (statuses, _open): (_, Vec<_>) =
            (0..STREAMS).map(open).collect::<anyhow::Result<_>>()?;
        Ok(statuses)
    })?;
    row("1,000 unfinished heads of 30 KiB", &|address| {
        let head = format!("POST /v1/chat/completions HTTP/1.1\r\nx-pad: {}", "x".repeat(30 << 10));
        let open = |_| Peer::to(address).and_then(|mut it| it.write(head.as_bytes()).map(|()| it));
        let _open: Vec<_> = (0..STREAMS).map(open).collect::<Result<_, _>>()?;
        Ok(vec![Peer::to(address)?.ask(&small)?])
    })?;

    let (mut whole, mut odd) = (chat(&["Hello.".into()], true), chat(&["Hello.".into()], false));
    (whole["model"], odd["max_tokens"]) = (json!("whole"), json!(vec![0; 4_000_000]));
    for (name, heavy, count) in [
        (
            "100 requests of 7 MiB at once",
            request("slow", &chat(&["x".repeat(7 << 20)], false)),
            100,
        ),
        (
            "30 requests of 31 MiB at once",
            request("slow", &chat(&["x".repeat(31 << 20)], false)),
            30,
        ),
        (
            "120 MB of comments before any content",
            request("comments", &chat(&["Hello.".into()], true)),
            1,
        ),
        ("120 MB of blank lines in whole mode", request("blank-lines", &whole), 1),
        ("an 8 MB array as `max_tokens`", request("answer", &odd), 1),
        ("a 41 MB answer", request("many-embeddings", &chat(&["Hello.".into()], false)), 1),
    ] {
        row(name, &|address| {
            thread::scope(|scope| {
                let heavy: Vec<_> =
                    (0..count).map(|_| scope.spawn(|| Peer::to(address)?.ask(&heavy))).collect();
                while !heavy.iter().all(|it| it.is_finished()) {
                    ensure!(
                        Peer::to(address)?.ask(&small)? == 200,
                        "a small request was not answered"
                    );
                    thread::sleep(Duration::from_millis(50));
                }
                heavy.into_iter().map(|it| it.join().expect("no panic")).collect()
            })
        })?;
    }
    Ok(())
}
