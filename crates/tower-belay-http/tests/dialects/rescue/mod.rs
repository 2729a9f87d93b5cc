//! Conversations that are rescued. The backends speak chat, so the other two APIs are translated.

mod histories;
mod last_resorts;
mod replies;

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};
use tower::{Layer, service_fn};
use tower_belay::event::What;
use tower_belay::{Events, Failure, Kind, Provenance};
use tower_belay_http::{
    Body, Client, ClientLayer, Dialect, Endpoint, ModelApi, Replay, Report, Upstream,
};

const PATHS: [&str; 3] = ["/v1/chat/completions", "/v1/messages", "/v1/responses"];

/// Each API, streamed and not.
fn callers() -> impl Iterator<Item = (&'static str, bool)> {
    PATHS.into_iter().flat_map(|path| [(path, false), (path, true)])
}

#[derive(Clone, Default)]
struct Said {
    text: &'static str,
    call: Option<(&'static str, &'static str)>,
    finish: Option<&'static str>,
    error: Option<(u16, String)>,
}

fn text(text: &'static str) -> Said {
    Said { text, ..Said::default() }
}

fn call(arguments: &'static str) -> Said {
    Said { call: Some(("weather", arguments)), ..Said::default() }
}

fn error(status: u16, message: impl Into<String>) -> Said {
    Said { error: Some((status, message.into())), ..Said::default() }
}

impl Said {
    fn response(self, is_stream: bool) -> Response<Body> {
        let respond = |status, media, body| {
            Response::builder()
                .status(status)
                .header("content-type", media)
                .body(body)
                .expect("a response")
        };
        if let Some((status, message)) = self.error {
            return respond(
                status,
                "application/json",
                json!({ "error": { "message": message } }).to_string().into(),
            );
        }
        let finish = self.finish.unwrap_or(if self.call.is_some() { "tool_calls" } else { "stop" });
        let calls = self.call.map(|(name, it)| json!([{ "index": 0, "id": "c", "function": { "name": name, "arguments": it } }]));
        let usage = json!({ "prompt_tokens": 20, "completion_tokens": 10 });
        if !is_stream {
            let choice = json!({ "message": { "content": self.text, "tool_calls": calls }, "finish_reason": finish });
            return respond(
                200,
                "application/json",
                json!({ "id": "a", "choices": [choice], "usage": usage }).to_string().into(),
            );
        }
        let chunk = |delta, finish: Option<&str>| json!({ "id": "a", "choices": [{ "index": 0, "delta": delta, "finish_reason": finish }] });
        let mut last = chunk(json!({}), Some(finish));
        last["usage"] = usage;
        let chunks = [
            chunk(json!({ "content": self.text }), None),
            chunk(json!({ "tool_calls": calls }), None),
            last,
        ];
        let events = chunks.map(|it| it.to_string()).into_iter().chain(["[DONE]".into()]);
        let frames = futures_util::StreamExt::then(stream::iter(events), async |event| {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            Ok::<_, Failure>(Frame::data(Bytes::from(format!("data: {event}\n\n"))))
        });
        respond(200, "text/event-stream", Body::new(StreamBody::new(frames)))
    }
}

struct Rig {
    client: Client,
    /// Each request, after the name of its backend.
    sent: Arc<Mutex<Vec<(String, String)>>>,
    events: Arc<Mutex<Vec<What>>>,
}

struct Got {
    text: String,
    report: Report,
    provenance: Provenance,
}

impl Rig {
    /// `answer` is given the request, and how many came before it.
    fn new(
        speaks: &[ModelApi],
        backends: &[&str],
        configure: impl FnOnce(ClientLayer) -> ClientLayer,
        answer: impl Fn(&Value, usize) -> Said + Clone + Send + Sync + 'static,
    ) -> Self {
        let (sent, events) = <(Arc<Mutex<Vec<_>>>, Arc<Mutex<Vec<_>>>)>::default();
        let (log, heard) = (sent.clone(), events.clone());
        let transport = service_fn(move |request: Request<Replay>| {
            let text =
                String::from_utf8_lossy(request.body().bytes().expect("it is held")).into_owned();
            let (body, mut log) = (
                serde_json::from_str::<Value>(&text).expect("JSON"),
                log.lock().expect("no panic"),
            );
            log.push((request.uri().host().expect("a host").to_owned(), text));
            std::future::ready(Ok::<_, Failure>(
                answer(&body, log.len() - 1).response(body["stream"] == true),
            ))
        });
        let upstream = |name: &&str| {
            let endpoint = Endpoint::new(&format!("http://{name}/v1"))
                .expect("a URL")
                .speaks(speaks.iter().copied());
            Upstream::new(*name, Dialect::openai()).endpoint(endpoint)
        };
        let layer =
            backends[1..].iter().fold(ClientLayer::new(upstream(&backends[0])), |it, name| {
                it.then(upstream(name), transport.clone())
            });
        let layer = layer.events(
            Events::new().listen(move |it| heard.lock().expect("no panic").push(it.what())),
        );
        Self { client: configure(layer).layer(transport), sent, events }
    }

    /// The last reply is repeated.
    fn scripted(
        backends: &[&str],
        configure: impl FnOnce(ClientLayer) -> ClientLayer,
        script: &[Said],
    ) -> Self {
        let script = script.to_vec();
        Self::new(&[ModelApi::Chat], backends, configure, move |_, at| {
            script[at.min(script.len() - 1)].clone()
        })
    }

    async fn post(&self, path: &str, body: &Value) -> Result<Got, Failure> {
        self.send(Request::post(path).body(Body::from(body.to_string())).expect("a request")).await
    }

    async fn send(&self, request: Request<Body>) -> Result<Got, Failure> {
        let (mut head, body) = self.client.send(request).await?.into_parts();
        let text = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into();
        let (report, provenance) = (
            head.extensions.remove().expect("a report"),
            head.extensions.remove().expect("a label"),
        );
        Ok(Got { text, report, provenance })
    }

    fn backends(&self) -> Vec<String> {
        self.sent.lock().expect("no panic").iter().map(|it| it.0.clone()).collect()
    }

    fn request(&self, at: usize) -> String {
        self.sent.lock().expect("no panic")[at].1.clone()
    }

    fn count(&self, what: What) -> usize {
        self.events.lock().expect("no panic").iter().filter(|it| **it == what).count()
    }
}

impl Got {
    fn has_flaw(&self, kind: Kind) -> bool {
        self.report.flaw() == Some(kind) || self.text.contains(&format!(": x-belay-flaw: {kind}\n"))
    }

    fn repairs(&self) -> Vec<&str> {
        let comments = self.text.lines().filter_map(|it| it.strip_prefix(": x-belay-repaired: "));
        comments.chain(self.report.repairs().map(|it| it as &str)).collect()
    }
}

fn schema() -> Value {
    json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] })
}

/// A question with one tool. `terms` may be `forced` or `structured`.
fn question(path: &str, is_stream: bool, terms: &str) -> Value {
    let (mut request, turns) = (
        json!({ "model": "m", "stream": is_stream }),
        json!([{ "role": "user", "content": "Rain?" }]),
    );
    let format = json!({ "type": "json_schema", "name": "a", "schema": schema() });
    let (fields, forced, structured) = match path {
        "/v1/messages" => (
            json!({ "messages": turns, "max_tokens": 500, "tools": [{ "name": "weather", "input_schema": schema() }] }),
            json!({ "type": "any" }),
            ("output_config", json!({ "format": { "type": "json_schema", "schema": schema() } })),
        ),
        "/v1/responses" => (
            json!({ "input": "Rain?", "tools": [{ "type": "function", "name": "weather", "parameters": schema() }] }),
            json!({ "type": "function", "name": "weather" }),
            ("text", json!({ "format": format })),
        ),
        _ => (
            json!({ "messages": turns, "tools": [{ "type": "function", "function": { "name": "weather", "parameters": schema() } }] }),
            json!("required"),
            ("response_format", json!({ "type": "json_schema", "json_schema": format })),
        ),
    };
    request
        .as_object_mut()
        .expect("an object")
        .extend(fields.as_object().cloned().expect("an object"));
    match terms {
        "forced" => request["tool_choice"] = forced,
        "structured" => request[structured.0] = structured.1,
        _ => {}
    }
    request
}
