//! What a quiet client sees while another floods the proxy and the backend cuts connections.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tokio::time::Instant;

use crate::backend;
use crate::peer::Peer;
use crate::requests::{chat, request_from};
use crate::server::{FLOOD, QUIET, Server};

const CALLS: usize = 500;
const CUTS_EVERY: usize = 50;
/// More than the default `max_requests`.
const FLOODING: usize = 2_500;
const CLIENTS: &str = "clients.flood.token_env = 'FLOOD'\nclients.quiet.token_env = 'QUIET'";

pub(crate) fn measure(program: &Path, folder: &Path) -> anyhow::Result<()> {
    println!("\n| A quiet client | answered | median | p99 |\n|---|--:|--:|--:|");
    let healthy = backend::start(None)?;
    let proxy = Server::belay(program, backend::start(Some(CUTS_EVERY))?, folder, CLIENTS)?;
    let flood = request_from(FLOOD, "slow", &chat(&["Hello.".into()], false));
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..FLOODING {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    _ = Peer::to(proxy.address).map(|mut client| client.ask(&flood));
                    thread::sleep(Duration::from_millis(250));
                }
            });
        }
        thread::sleep(Duration::from_secs(2));
        // The flood shares this machine's cores, so both are measured while it lasts.
        let measured = row("straight to a healthy backend", healthy)
            .and_then(|()| row("through `belay`, to a backend that cuts", proxy.address));
        is_over.store(true, Relaxed);
        measured
    })
}

fn row(name: &str, address: SocketAddr) -> anyhow::Result<()> {
    let request = request_from(QUIET, "soon", &chat(&["Hello.".into()], false));
    let (mut answered, mut times) = (0, Vec::new());
    for _ in 0..CALLS {
        let start = Instant::now();
        answered += usize::from(Peer::to(address)?.ask(&request)? == 200);
        times.push(start.elapsed());
    }
    times.sort_unstable();
    let [median, p99] = [50, 99].map(|percent| times[CALLS * percent / 100].as_millis());
    println!("| {name} | {answered} of {CALLS} | {median} ms | {p99} ms |");
    Ok(())
}
