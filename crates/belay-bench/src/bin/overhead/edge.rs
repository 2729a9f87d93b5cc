//! The HTTP edge's own work, over a transport that answers from memory.

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::json;
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::Failure;
use tower_belay_http::{
    Body, Client, ClientLayer, Dialect, Endpoint, ModelApi, Replay, TranslateLayer, Upstream,
};

fn client(
    dialect: Dialect,
    media: &'static str,
    chunk: String,
    chunks: usize,
) -> anyhow::Result<Client> {
    let chunk = Bytes::from(chunk);
    let transport = service_fn(move |_: Request<Replay>| {
        let frames =
            std::iter::repeat_n(chunk.clone(), chunks).map(|it| Ok::<_, Failure>(Frame::data(it)));
        std::future::ready(
            Response::builder()
                .header("content-type", media)
                .body(StreamBody::new(stream::iter(frames))),
        )
    });
    let endpoint = Endpoint::new("http://127.0.0.1/v1")?.bearer("sk-0123456789abcdef")?;
    let endpoint = if dialect.is_model() { endpoint.model("big") } else { endpoint };
    Ok(ClientLayer::new(Upstream::new("model", dialect).endpoint(endpoint)).layer(transport))
}

/// The best of five rounds, in seconds for each request, and the bytes of one response.
async fn time(client: &Client, requests: u32) -> anyhow::Result<(f64, usize)> {
    let question = json!({ "model": "any", "messages": [{ "role": "user", "content": "Summarise this. ".repeat(60) }] });
    let (question, mut best, mut bytes) = (Bytes::from(question.to_string()), f64::MAX, 0);
    for _ in 0..5 {
        let start = Instant::now();
        for _ in 0..requests {
            let request = Request::post("/chat/completions").body(Body::from(question.clone()))?;
            let mut body = client.send(request).await?.into_body();
            bytes = 0;
            while let Some(frame) = body.frame().await {
                bytes += frame?.data_ref().map_or(0, Bytes::len);
            }
        }
        best = best.min(start.elapsed().as_secs_f64() / f64::from(requests));
    }
    Ok((best, bytes))
}

pub(crate) async fn report() -> anyhow::Result<()> {
    let choice = json!({ "index": 0, "message": { "role": "assistant", "content": "A summary. ".repeat(40) }, "finish_reason": "stop" });
    let answer =
        json!({ "choices": [choice], "usage": { "prompt_tokens": 250, "completion_tokens": 120 } });
    for dialect in [Dialect::http(), Dialect::openai()] {
        let (seconds, _) =
            time(&client(dialect.clone(), "application/json", answer.to_string(), 1)?, 10_000)
                .await?;
        println!("HTTP edge, {} dialect: {:.1} µs a request", dialect.name(), seconds * 1e6);
    }

    let event = |finish: Option<&str>| {
        let choices =
            json!([{ "index": 0, "delta": { "content": " word" }, "finish_reason": finish }]);
        let event = json!({ "id": "chatcmpl-0123456789", "object": "chat.completion.chunk", "created": 1, "model": "big", "choices": choices });
        format!("data: {event}\n\n")
    };
    let chunk = event(None).repeat(99) + &event(Some("stop"));
    let (seconds, bytes) =
        time(&client(Dialect::openai(), "text/event-stream", chunk, 500)?, 1).await?;
    println!(
        "stream scanning: {:.0} MB/s, in events of {} bytes",
        bytes as f64 / seconds / 1e6,
        event(None).len()
    );
    translation().await
}

/// An agent's conversation of 400 KiB: 80 tool calls, each of which has read some code.
async fn translation() -> anyhow::Result<()> {
    let code = "    let name = format!(\"{}\\n\", user.name); // shown to others\n    if name.is_empty() {\n\treturn None;\n    }\n";
    let turns = (0..80).flat_map(|number| {
        let id = format!("toolu_{number}");
        let call = json!({ "type": "tool_use", "id": id, "name": "read", "input": { "path": "src/lib.rs" } });
        let result = json!({ "type": "tool_result", "tool_use_id": id, "content": code.repeat(43) });
        [json!({ "role": "assistant", "content": [call] }), json!({ "role": "user", "content": [result] })]
    });
    let mut body =
        Bytes::from(json!({ "max_tokens": 200, "messages": Vec::from_iter(turns) }).to_string());
    unused_backups(&body).await?;
    let (chat, messages, responses) = (
        (ModelApi::Chat, "/v1/chat/completions"),
        (ModelApi::Messages, "/v1/messages"),
        (ModelApi::Responses, "/v1/responses"),
    );
    for [(from, path), (to, _)] in
        [messages, chat, responses, messages, responses, chat, messages].array_windows()
    {
        let (sent, received) = std::sync::mpsc::channel();
        let backend = service_fn(move |request: Request<Replay>| {
            _ = sent.send(request.body().bytes().cloned().unwrap_or_default());
            std::future::ready(Err::<Response<Body>, _>(Failure::new(
                tower_belay::Kind::Unreachable,
            )))
        });
        let (service, mut times) =
            (TranslateLayer::new(&Dialect::compatible()).speaks([*to]).layer(backend), Vec::new());
        let mut translated = Bytes::new();
        for _ in 0..101 {
            let (request, start) =
                (Request::post(*path).body(Replay::from(body.clone()))?, Instant::now());
            _ = service.clone().oneshot(request).await;
            times.push(start.elapsed());
            translated = received.try_recv()?;
        }
        times.sort();
        println!(
            "translating {} KiB from {from:?} to {to:?}: {:.2} ms",
            body.len() >> 10,
            times[50].as_secs_f64() * 1e3
        );
        body = translated;
    }
    Ok(())
}

async fn unused_backups(body: &Bytes) -> anyhow::Result<()> {
    let answer =
        r#"{"type":"message","content":[{"type":"text","text":"Done."}],"stop_reason":"end_turn"}"#;
    let transport = service_fn(move |_: Request<Replay>| {
        std::future::ready(Ok::<_, Failure>(Response::new(Body::from(answer))))
    });
    let upstream = |name: &str, api| {
        let endpoint = Endpoint::new("http://localhost/v1")?.model(name).speaks([api]);
        anyhow::Ok(Upstream::new(name, Dialect::compatible()).endpoint(endpoint))
    };
    let alone = ClientLayer::new(upstream("main", ModelApi::Messages)?);
    let backed = ["a", "b", "c"].into_iter().try_fold(alone.clone(), |chain, name| {
        anyhow::Ok(chain.then(upstream(name, ModelApi::Chat)?, transport))
    })?;
    let mut sides = [alone, backed].map(|it| (it.layer(transport), Vec::new()));
    for side in (0..1_002).map(|it| it % 2) {
        let (request, start) =
            (Request::post("/v1/messages").body(Body::from(body.clone()))?, Instant::now());
        sides[side].0.send(request).await?;
        sides[side].1.push(start.elapsed());
    }
    let [alone, backed] =
        sides.map(|(_, mut times)| times.select_nth_unstable(250).1.as_secs_f64() * 1e6);
    println!(
        "a call of {} KiB: {alone:.0} µs, and {backed:.0} µs with three unused backups",
        body.len() >> 10
    );
    Ok(())
}
