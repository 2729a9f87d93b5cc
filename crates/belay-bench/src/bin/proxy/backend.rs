//! A model that answers as the request's `x-reply` header says.

use std::net::{SocketAddr, TcpListener};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{sleep, spawn};
use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::peer::Peer;

/// Long enough for each token to travel alone, as a real model's do.
const BETWEEN_TOKENS: Duration = Duration::from_micros(200);
const STREAM: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

static ANSWER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    answer(&json!({ "role": "assistant", "content": "A summary. ".repeat(40) }), "stop")
});
static CALL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let function =
        json!({ "name": "tool_49", "arguments": r#"{"path":"src/main.rs","limit":40}"# });
    let calls = json!([{ "id": "call_1", "type": "function", "function": function }]);
    answer(&json!({ "role": "assistant", "content": null, "tool_calls": calls }), "tool_calls")
});
static EMBEDDINGS: LazyLock<Vec<u8>> = LazyLock::new(|| embeddings(54));

/// It cuts a connection in place of every `cuts_every`th answer.
pub(crate) fn start(cuts_every: Option<usize>) -> anyhow::Result<SocketAddr> {
    static REQUESTS: AtomicUsize = AtomicUsize::new(1);
    let is_cut =
        move || cuts_every.is_some_and(|n| REQUESTS.fetch_add(1, Relaxed).is_multiple_of(n));
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    spawn(move || {
        for mut peer in listener.incoming().flatten().flat_map(Peer::new) {
            spawn(move || while reply(&mut peer, is_cut).is_ok() {});
        }
    });
    Ok(address)
}

fn reply(peer: &mut Peer, is_cut: impl Fn() -> bool) -> anyhow::Result<()> {
    let head = peer.read()?;
    ensure!(!is_cut(), "cut");
    let asked = head.lines().find_map(|line| line.strip_prefix("x-reply: ")).unwrap_or_default();
    let token = event(
        &json!([{ "index": 0, "delta": { "content": " word" }, "finish_reason": null }]),
        &Value::Null,
    );
    match asked {
        "call" => peer.write(&CALL)?,
        "embeddings" => peer.write(&EMBEDDINGS)?,
        "many-embeddings" => peer.write(&embeddings(2_100))?,
        "slow" => {
            sleep(Duration::from_secs(3));
            peer.write(&ANSWER)?;
        }
        "soon" => {
            sleep(Duration::from_millis(20));
            peer.write(&ANSWER)?;
        }
        "open" => {
            peer.write(STREAM)?;
            peer.write_chunk(&token)?;
        }
        "tokens" | "burst" => {
            peer.write(STREAM)?;
            for _ in 0..500 {
                peer.write_chunk(&token)?;
                sleep(if asked == "tokens" { BETWEEN_TOKENS } else { Duration::ZERO });
            }
            end_stream(peer)?;
        }
        "comments" | "blank-lines" => {
            peer.write(STREAM)?;
            let (first, flood) =
                if asked == "comments" { (":\n\n", ":\n\n") } else { (&*token, "\n") };
            peer.write_chunk(first)?;
            let flood = flood.repeat(60_000 / flood.len());
            (0..2_000).try_for_each(|_| peer.write_chunk(&flood))?;
            end_stream(peer)?;
        }
        _ => peer.write(&ANSWER)?,
    }
    Ok(())
}

fn answer(message: &Value, finish: &str) -> Vec<u8> {
    let choice = json!({ "index": 0, "message": message, "finish_reason": finish });
    whole(
        &json!({ "id": "1", "object": "chat.completion", "model": "big", "choices": [choice], "usage": usage() }),
    )
}

fn end_stream(peer: &mut Peer) -> std::io::Result<()> {
    peer.write_chunk(&event(
        &json!([{ "index": 0, "delta": {}, "finish_reason": "stop" }]),
        &Value::Null,
    ))?;
    peer.write_chunk(&event(&json!([]), &usage()))?;
    peer.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")
}

fn event(choices: &Value, usage: &Value) -> String {
    let event = json!({ "id": "chatcmpl-0123456789", "object": "chat.completion.chunk", "created": 1, "model": "big", "choices": choices, "usage": usage });
    format!("data: {event}\n\n")
}

fn usage() -> Value {
    json!({ "prompt_tokens": 250, "completion_tokens": 120, "total_tokens": 370 })
}

/// Each is about 19 KiB.
fn embeddings(count: usize) -> Vec<u8> {
    let vector: Vec<_> = (1..=1_536).map(|n| (f64::from(n).sin() * 1e8).round() / 1e9).collect();
    let item = json!({ "object": "embedding", "index": 0, "embedding": vector });
    whole(&json!({ "object": "list", "data": vec![item; count], "model": "big", "usage": usage() }))
}

fn whole(body: &Value) -> Vec<u8> {
    let (head, body) = ("HTTP/1.1 200 OK\r\ncontent-type: application/json", body.to_string());
    format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into()
}
