//! The real proxy, in front of two simulated providers that need no network.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::service_fn;
use tower_belay_http::{Body, Replay};

use crate::app::App;
use crate::config::Config;
use crate::reload_state::ReloadState;
use crate::transport::Transport;

const CONFIG: &str = r#"[backends.main]
url = "https://main.example/v1"
model = "large"

[backends.spare]
url = "https://spare.example/v1"
model = "small"

[routes.smart]
backends = ["main", "spare"]
"#;

/// What happens to the primary, and its replies to the attempts that follow.
const STORY: [(&str, &[u16]); 4] = [
    ("All is well", &[200]),
    ("main is overloaded for a moment", &[503, 200]),
    ("main's key expires", &[401]),
    ("main is not asked again for now", &[]),
];

pub(super) async fn run(out: &mut impl Write) -> anyhow::Result<()> {
    let asked = Arc::new(AtomicUsize::new(0));
    let providers = service_fn(move |request: Request<Replay>| {
        let mut script = STORY.iter().flat_map(|(_, statuses)| *statuses).copied();
        let is_main = request.uri().host() == Some("main.example");
        let status =
            if is_main { script.nth(asked.fetch_add(1, Relaxed)).unwrap_or(401) } else { 200 };
        std::future::ready(reply(status).map_err(|it| tower::BoxError::from(it).into()))
    });
    let config = Config::parse(CONFIG, Path::new(""))?;
    let state = ReloadState::start(&config, Transport::new(providers)).await?;
    let app = App::new(config, state, None)?;

    writeln!(
        out,
        "The proxy has this configuration, and both providers are simulated:\n\n{CONFIG}"
    )?;
    for (event, _) in STORY {
        let question = json!({ "model": "smart", "messages": [{ "role": "user", "content": "Norway's capital?" }] });
        let request = Request::post("/v1/chat/completions").body(question.to_string().into())?;
        let (head, body) = app.clone().handle(request).await.into_parts();
        let answer: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        writeln!(
            out,
            "{event}. The client gets {}, {}",
            head.status, answer["choices"][0]["message"]["content"]
        )?;
        for label in ["x-belay-source", "x-belay-quality", "x-belay-attempts"] {
            head.headers
                .get(label)
                .map(|value| anyhow::Ok(writeln!(out, "    {label}: {}", value.to_str()?)?))
                .transpose()?;
        }
    }
    Ok(())
}

fn reply(status: u16) -> http::Result<Response<Body>> {
    let body = match status {
        200 => {
            json!({ "choices": [{ "message": { "role": "assistant", "content": "Oslo." }, "finish_reason": "stop" }] })
        }
        401 => json!({ "error": { "code": "invalid_api_key", "message": "The key has expired." } }),
        _ => json!({ "error": { "message": "Overloaded." } }),
    };
    Response::builder()
        .status(status)
        .header("content-type", "application/json")
        .body(body.to_string().into())
}
