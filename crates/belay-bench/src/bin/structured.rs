//! How often a real model's structured answers are valid, with and without repair.

use std::future::ready;

use clap::Parser;
use futures_util::{StreamExt, stream};
use http::Request;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_belay::{Limit, Run};
use tower_belay_http::{ClientLayer, Dialect, Endpoint, JsonClient, Replay, Reqwest, Upstream};

const AT_ONCE: usize = 64;
const NAMES: [&str; 10] =
    ["Ada", "Bo", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "Jun"];
const CITIES: [&str; 5] = ["Oslo", "Lima", "Cairo", "Osaka", "Perth"];

#[derive(Parser)]
struct Args {
    /// The base URL of a server that speaks chat completions and needs no key.
    url: String,
    #[arg(long, default_value_t = 200)]
    count: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), tower::BoxError> {
    let args = Args::parse();
    println!("| | Valid | Valid, with the right values | Tokens |\n|---|--:|--:|--:|");
    for (name, configure) in
        [("without repair", (|it| it) as fn(_) -> _), ("with repair", ClientLayer::repair)]
    {
        let upstream =
            Upstream::new("model", Dialect::llamacpp()).endpoint(Endpoint::new(&args.url)?);
        let model = configure(ClientLayer::new(upstream))
            .layer(Reqwest::new()?.map_request(without_grammar));
        let (model, run) = (model.json("/chat/completions"), Run::builder().build()?);
        let answers = stream::iter(0..args.count).map(|seed| ask(model.clone(), seed));
        let valid: Vec<_> =
            run.scope(answers.buffer_unordered(AT_ONCE).filter_map(ready).collect()).await;
        let (valid, right) = (valid.len(), valid.iter().filter(|it| **it).count());
        println!("| {name} | {valid} | {right} | {} |", run.budget().spent(Limit::Tokens));
    }
    Ok(())
}

/// `None` unless the answer is valid, and otherwise whether its values are right.
async fn ask(model: JsonClient, seed: usize) -> Option<bool> {
    let person =
        json!({ "name": NAMES[seed % 10], "age": 20 + seed % 47, "city": CITIES[seed / 10 % 5] });
    let reply = model.oneshot(question(&person, seed)).await.ok()?.value;
    let answer: Value =
        serde_json::from_str(reply["choices"][0]["message"]["content"].as_str()?).ok()?;
    let is_valid =
        answer["name"].is_string() && answer["age"].is_i64() && answer["city"].is_string();
    is_valid.then(|| ["name", "age", "city"].iter().all(|key| answer[key] == person[key]))
}

fn question(person: &Value, seed: usize) -> Value {
    let (name, age, city) = (&person["name"], &person["age"], &person["city"]);
    let fact = format!("{name} is {age} years old and lives in {city}.").replace('"', "");
    let prompt = format!(
        "{fact} Reply with only a JSON object with the keys \"name\", \"age\" and \"city\"."
    );
    let properties = json!({ "name": { "type": "string" }, "age": { "type": "integer" }, "city": { "type": "string" } });
    let schema =
        json!({ "type": "object", "properties": properties, "required": ["name", "age", "city"] });
    json!({
        "model": "local", "seed": seed, "max_tokens": 60,
        "messages": [{ "role": "user", "content": prompt }],
        "response_format": { "type": "json_schema", "json_schema": { "name": "person", "schema": schema } },
    })
}

/// As for a server that ignores the format. One that obeys it cannot answer wrongly.
fn without_grammar(mut request: Request<Replay>) -> Request<Replay> {
    let mut body: Value =
        serde_json::from_slice(request.body().bytes().expect("it is held")).expect("it is ours");
    body.as_object_mut().expect("it is ours").remove("response_format");
    request.headers_mut().remove(http::header::CONTENT_LENGTH);
    request.map(|_| bytes::Bytes::from(body.to_string()).into())
}
