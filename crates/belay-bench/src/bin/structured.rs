//! How often a real model's structured answers are valid, with and without repair.

use clap::Parser;
use http::Request;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_belay::{Failure, Limit, Run};
use tower_belay_http::{ClientLayer, Dialect, Endpoint, Replay, Reqwest, Upstream};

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
        let (mut valid, mut right) = (0, 0);
        for seed in 0..args.count {
            let person = json!({ "name": NAMES[seed % 10], "age": 20 + seed % 47, "city": CITIES[seed / 10 % 5] });
            let answer: Result<_, Failure> =
                run.scope(model.clone().oneshot(question(&person, seed))).await;
            let answer = answer.ok().and_then(|it| {
                serde_json::from_str::<Value>(
                    it.value["choices"][0]["message"]["content"].as_str()?,
                )
                .ok()
            });
            let answer = answer.filter(|it| {
                it["name"].is_string() && it["age"].is_i64() && it["city"].is_string()
            });
            valid += usize::from(answer.is_some());
            right += usize::from(answer.is_some_and(|it| {
                ["name", "age", "city"].iter().all(|key| it[key] == person[key])
            }));
        }
        println!("| {name} | {valid} | {right} | {} |", run.budget().spent(Limit::Tokens));
    }
    Ok(())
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
        "model": "local", "seed": seed, "max_tokens": 80,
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
