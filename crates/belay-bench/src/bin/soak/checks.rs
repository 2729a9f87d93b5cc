//! Each prints what it has measured, and says whether that is as it should be.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;
use tower_belay_test::Reply;

use crate::backends::{Backends, TOKENS};
use crate::proxy::{PERMITS, Proxy, token};
use crate::traffic::client;

const MOST_GROWTH: f64 = 1.1;
/// Long enough for every attempt to end, and for an open breaker to probe.
const SETTLING: Duration = Duration::from_secs(20);

/// The first third is for warming up.
pub(crate) fn flat(name: &str, samples: &[f64]) -> bool {
    let thirds =
        Vec::from_iter(samples.chunks(samples.len().div_ceil(3)).map(|third| {
            *third.to_vec().select_nth_unstable_by(third.len() / 2, f64::total_cmp).1
        }));
    println!("Median memory of {name} in each third: {thirds:.1?} MiB");
    thirds[2] <= thirds[1] * MOST_GROWTH
}

/// With no permit lost, each first backend can still be sent as many requests at once as it has permits.
pub(crate) async fn every_permit_is_free(
    proxy: &Proxy,
    backends: &Backends,
) -> anyhow::Result<bool> {
    sleep(SETTLING).await;
    let (client, mut are_free) = (client()?, true);
    for (route, model) in [("only-exact", &backends.exact), ("only-rough", &backends.rough)] {
        let ask = || {
            let body =
                json!({ "model": route, "messages": [{ "role": "user", "content": "Hello" }] });
            client
                .post(format!("{}/v1/chat/completions", proxy.url))
                .bearer_auth(token("admin"))
                .json(&body)
                .send()
        };
        model.server.switch_to([Reply::chat("Hello").after(Duration::from_millis(600))]);
        // Timely answers close its breaker, and widen any window.
        let mut most = 0;
        for _ in 0..20 {
            let count = async {
                sleep(Duration::from_millis(400)).await;
                model.server.in_flight()
            };
            most = tokio::join!(join_all((0..2 * PERMITS).map(|_| ask())), count).1;
            if most >= PERMITS {
                break;
            }
        }
        println!("Requests at once on {route}: {most}, for {PERMITS} permits");
        are_free &= most == PERMITS;
    }
    Ok(are_free)
}

/// It stops the proxy, whose state file then has both what is spent and what is still reserved.
pub(crate) async fn spending_is_as_billed(
    proxy: &mut Proxy,
    backends: &Backends,
) -> anyhow::Result<bool> {
    let status = client()?.get(format!("{}/status.json", proxy.url)).bearer_auth(token("admin"));
    let status: Value = status.send().await?.json().await?;
    proxy.stop().await?;
    let log = fs::read_to_string(proxy.file("access.log"))?;
    let lines = log.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let saved = fs::read(proxy.file("belay.state.json"))
        .ok()
        .map(|it| serde_json::from_slice::<Value>(&it))
        .transpose()?;

    let mut agrees = true;
    for (name, model) in [("exact", &backends.exact), ("rough", &backends.rough)] {
        let budget = format!("client/{name}");
        let mut budgets = status["budgets"].as_array().context("no budgets")?.iter();
        let spent = budgets.find(|it| it["name"] == *budget && it["resource"] == "tokens");
        let spent = spent.and_then(|it| it["spent"].as_u64()).context("no spending")?;
        let own = || lines.iter().filter(|it| it["client"] == name);
        let [logged, estimated] = ["tokens", "estimated_tokens"]
            .map(|field| own().filter_map(|it| it[field].as_u64()).sum::<u64>());
        let held = saved
            .as_ref()
            .map(|it| it["budgets"][&budget]["tokens"].as_u64().unwrap_or(0).abs_diff(spent));
        let billed = model.billed.load(Relaxed);
        println!(
            "Tokens of {name}: {billed} billed, {spent} spent, {logged} in the log of which {estimated} are estimates, {held:?} still reserved"
        );
        // An answer that nobody read to its end was billed, and could only be estimated.
        let unread = own()
            .filter(|it| it["estimated_tokens"] != 0)
            .map(|it| it["attempts"].as_array().map_or(0, Vec::len) as u64 + 1);
        let reported = spent.saturating_sub(estimated);
        agrees &= spent == logged
            && held.is_none_or(|it| it == 0)
            && (name == "rough" || estimated == 0)
            && (reported..=reported + TOKENS * unread.sum::<u64>()).contains(&billed);
    }
    Ok(agrees)
}
