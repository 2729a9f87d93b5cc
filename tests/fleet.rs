//! Separate processes on real Redis and PostgreSQL. Run with `-- --ignored`.
#![cfg(unix)]

#[path = "fleet/breakers.rs"]
mod breakers;
#[path = "fleet/budgets.rs"]
mod budgets;
#[path = "fleet/failovers.rs"]
mod failovers;
#[path = "fleet/jobs.rs"]
mod jobs;
#[path = "fleet/rates.rs"]
mod rates;
#[path = "fleet/servers.rs"]
mod servers;
#[path = "compat/v0_3/jobs.rs"]
mod stored_jobs;
#[path = "fleet/stores.rs"]
mod stores;
#[path = "compat/v0_2/ticket.rs"]
mod ticket;

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt};
use tower_belay_fleet::Fleet;

use crate::servers::{Postgres, Redis};

const ORDERS: &str = "BELAY_WORKER_ORDERS";
const PATIENCE: Duration = Duration::from_secs(120);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A test starts its workers by running itself again, with orders.
struct Worker {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn start(orders: &Value) -> Self {
        let test = std::thread::current().name().expect("tests run on named threads").to_owned();
        let mut command = Command::new(std::env::current_exe().expect("this program"));
        command
            .args(["--ignored", "--exact", "--nocapture", &test])
            .env(ORDERS, orders.to_string());
        if let Some(authority) = orders["authority"].as_str() {
            command.env("SSL_CERT_FILE", authority);
        }
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("a worker");
        Self { lines: BufReader::new(child.stdout.take().expect("piped")).lines(), child }
    }

    async fn hear(&mut self) -> Value {
        loop {
            let line =
                timeout(PATIENCE, self.lines.next_line()).await.expect("the worker is silent");
            if let Some((_, json)) =
                line.expect("text").expect("the worker has ended").split_once("says ")
            {
                return serde_json::from_str(json).expect("JSON");
            }
        }
    }

    async fn tell(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().expect("piped");
        stdin.write_all(format!("{line}\n").as_bytes()).await.expect("the worker is listening");
    }

    async fn signal(&self, signal: &str) {
        servers::signal(self.child.id().expect("it is running"), signal);
    }
}

/// In a worker, what it was told to do.
fn orders() -> Option<Value> {
    serde_json::from_str(&std::env::var(ORDERS).ok()?).ok()
}

fn say(news: &Value) {
    println!("says {news}");
}

async fn listen() -> String {
    let mut line = String::new();
    BufReader::new(tokio::io::stdin()).read_line(&mut line).await.expect("text");
    line.trim().to_owned()
}

async fn join(url: &str) -> Fleet {
    Fleet::builder(url).connect().await.expect("Redis takes the password")
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        sleep(ms(10)).await;
    }
}
