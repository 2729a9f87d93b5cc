//! What `belay check` prints.

use std::fmt::Write;
use std::time::Duration;

use humantime::format_duration;
use tower_belay_http::Dialect;

use crate::backends;
use crate::config::{Config, Stream};

pub(crate) fn describe(config: &Config) -> anyhow::Result<String> {
    let routes = config.routes.iter().map(|(name, route)| {
        let stream = match route.stream {
            Stream::Live => "live",
            Stream::Whole => "whole",
            Stream::Resume => "resumed",
        };
        (format!("route {name} ({stream} streams)"), &route.backends, true)
    });
    let tools = config
        .tools
        .iter()
        .map(|(name, tool)| (format!("tool /tools/{name}"), &tool.backends, false));

    let mut text = format!("The configuration is valid. It listens on {}.\n", config.listen());
    for (heading, names, is_route) in routes.chain(tools) {
        writeln!(text, "\n{heading}: {}", names.join(" -> "))?;
        let (mut attempts, mut time) = (0, Duration::ZERO);
        let members = || names.iter().flat_map(|name| config.members(name));
        let is_anthropic = |name: &String| {
            config.backends[name].dialect.as_ref().is_some_and(|it| it.name() == "anthropic")
        };
        let mixes_apis = members().any(is_anthropic) && !members().all(is_anthropic);
        for name in members() {
            let (backend, settings) =
                (&config.backends[name], config.backends[name].settings(&config.defaults));
            let keys = backend.keys(name);
            keys.iter()
                .try_for_each(|(_, key)| backends::endpoint(config, name, *key).map(drop))?;
            let is_model = backend.dialect.as_ref().map_or(is_route, Dialect::is_model);
            let tries = settings.attempts.map_or(3, |it| u32::from(it.get()));
            let timeout = backends::timeout(&settings, is_model);
            let model =
                backend.model.as_ref().map(|model| format!("{model} at ")).unwrap_or_default();
            writeln!(
                text,
                "  {name}: {model}{}, {tries} attempts of {}",
                backend.url.origin,
                format_duration(timeout)
            )?;
            if keys.len() > 1 {
                writeln!(text, "    a pool of {} keys", keys.len())?;
            }
            if mixes_apis && backend.speaks.is_empty() {
                writeln!(text, "    nothing is translated for it, unless you set speaks")?;
            }
            attempts += tries * keys.len() as u32;
            time += timeout * tries * keys.len() as u32
                + backends::retry_policy(&settings)?.longest_backoff();
        }
        let time = format_duration(Duration::from_secs(time.as_secs_f64().ceil() as u64));
        writeln!(text, "  worst case: {attempts} attempts, {time}")?;
    }
    Ok(
        text + "\nTimes run to a stream's first content. A backend that asks for a wait adds up to a minute each time,\nand one that is full up to its max_queue_wait. Rivals, and quick failures that use no attempt, are not counted.\n"
    )
}
