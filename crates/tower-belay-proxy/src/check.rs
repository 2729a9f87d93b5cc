//! What `belay check` prints.

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use humantime::format_duration;
use tower_belay_http::{Dialect, ModelApi};

use crate::backends;
use crate::config::{Backend, Config, Stream};

/// Providers' examples end in these, and a base URL does not.
const ADDED_PATHS: [&str; 3] = ["/chat/completions", "/messages", "/responses"];

pub(crate) fn describe(config: &Config) -> anyhow::Result<String> {
    let routes = config.routes.iter().map(|(name, route)| {
        let stream = match route.stream {
            Stream::Live => "live",
            Stream::Whole => "whole",
            Stream::Resume => "resumed",
        };
        let rescues = [
            (route.repair, ", repair"),
            (route.unstick, ", unstick"),
            (route.max_repeats.is_some(), ", max_repeats"),
            (route.last_good.is_some(), ", last_good"),
            (route.default_answer.is_some(), ", default_answer"),
        ];
        let rescues = String::from_iter(rescues.into_iter().filter(|it| it.0).map(|it| it.1));
        (format!("route {name} ({stream} streams{rescues})"), &route.backends, true)
    });
    let tools = config.tools.iter().map(|(name, tool)| {
        let kind = if config.is_mcp(tool) { "MCP server" } else { "tool" };
        (format!("{kind} /tools/{name}"), &tool.backends, false)
    });

    let mut text = format!("The configuration is valid. It listens on {}.\n", config.listen());
    // It is no error, since a service manager may make the folder.
    let folder = config.budget.state_file.as_deref().and_then(Path::parent);
    if let Some(folder) = folder.filter(|it| !it.join(".").is_dir()) {
        writeln!(text, "warning: budget.state_file: there is no folder {}", folder.display())?;
    }
    for (heading, names, is_route) in routes.chain(tools) {
        writeln!(text, "\n{heading}: {}", names.join(" -> "))?;
        let (mut attempts, mut time) = (0, Duration::ZERO);
        let members = || names.iter().flat_map(|name| config.members(name));
        let first = members().next().map(|it| &config.backends[it]);
        let first_takes = first.map(callers).unwrap_or_default();
        for name in members() {
            let (backend, settings) =
                (&config.backends[name], config.backends[name].settings(&config.defaults));
            let keys = backend.keys(name);
            keys.iter()
                .try_for_each(|(_, key)| backends::endpoint(config, name, *key).map(drop))?;
            let is_model = backend.dialect.as_ref().map_or(is_route, Dialect::is_model);
            let tries = settings.attempts.map_or(3, |it| u32::from(it.get()));
            let timeout = backends::timeout(&settings, is_model || backend.is_mcp());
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
            if is_route {
                let takes = callers(backend);
                let named = takes.iter().map(|(api, how)| format!("{api}{how}"));
                writeln!(text, "    takes {}", Vec::from_iter(named).join(", "))?;
                let path = backend.url.whole.path().trim_end_matches('/');
                if let Some(end) = ADDED_PATHS.iter().find(|it| path.ends_with(*it)) {
                    writeln!(
                        text,
                        "    warning: each request adds its own path; take {end} off its url"
                    )?;
                }
                if backend.model.is_none()
                    && first.is_some_and(|it| is_claude(it) != is_claude(backend))
                {
                    writeln!(
                        text,
                        "    warning: it will be asked for the first backend's model, unless you set model"
                    )?;
                }
                let lacks = first_takes
                    .iter()
                    .map(|it| it.0)
                    .filter(|api| takes.iter().all(|it| it.0 != *api));
                let lacks = Vec::from_iter(lacks).join(" or ");
                match (lacks.is_empty(), backend.speaks.is_empty()) {
                    (true, _) => {}
                    (false, true) => writeln!(
                        text,
                        "    warning: it is no backup for {lacks}; nothing is translated for it, unless you set speaks"
                    )?,
                    (false, false) => writeln!(text, "    warning: it is no backup for {lacks}")?,
                }
            }
            attempts += tries * keys.len() as u32;
            time += timeout * tries * keys.len() as u32
                + backends::retry_policy(&settings)?.longest_backoff();
        }
        let time = format_duration(Duration::from_secs(time.as_secs_f64().ceil() as u64));
        writeln!(text, "  worst case: {attempts} attempts, {time}")?;
    }
    Ok(
        text + "\nTimes run to a stream's first content. A backend that asks for a wait adds up to a minute each time,\nand one that is full up to its max_queue_wait. The worst case leaves out rivals, repairs, and quick failures that use no attempt.\n"
    )
}

fn is_claude(backend: &Backend) -> bool {
    backend.dialect.as_ref().is_some_and(|it| it.name() == "anthropic")
}

/// The APIs whose requests can reach `backend`, and how. With no `speaks`, its dialect is all that we know.
fn callers(backend: &Backend) -> Vec<(&'static str, &'static str)> {
    use ModelApi::{Chat, Gemini, Messages, Responses};
    let dialect = backend.dialect.as_ref().map_or("", Dialect::name);
    let usual: &[_] = match dialect {
        "anthropic" => &[Messages],
        "openai" | "azure" => &[Chat, Responses],
        _ => &[Chat],
    };
    let own = if backend.speaks.is_empty() { usual } else { &backend.speaks };
    let translates = backend.speaks.iter().any(|it| *it != Gemini);
    let apis =
        [(Chat, "chat"), (Messages, "messages"), (Responses, "responses"), (Gemini, "gemini")];
    let how = |api| match api {
        _ if own.contains(&api) => Some(""),
        Gemini => matches!(dialect, "gemini" | "vertex").then_some(""),
        _ => translates.then_some(" (translated)"),
    };
    apis.into_iter().filter_map(|(api, name)| Some((name, how(api)?))).collect()
}
