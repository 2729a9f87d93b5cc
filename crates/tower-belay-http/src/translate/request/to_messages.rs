//! A chat completion, as a messages request.

use super::{Draft, Unsupported, message_turns, schema, unknown, unsupported};
use crate::wire::json::{Array, Json, Object, Verbatim, object};

/// The messages API needs a limit, and every model takes this one.
const USUAL_MAX_TOKENS: u64 = 4_096;
const NO_PARAMETERS: Verbatim<'_> = Verbatim(br#"{"type":"object","properties":{}}"#);

pub(super) fn write(request: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
    let [mut turns, mut tools, mut choice, mut parallel, mut limit, mut user] = [Json::NULL; 6];
    let [mut temperature, mut top_p, mut effort, mut format] = [Json::NULL; 4];
    request.try_fields(|key, value| {
        match key {
            _ if value.is_null() => {}
            "model" | "stream" => draft.fields.set(key, value),
            "stream_options" => draft.context.shows_usage = value.get("include_usage").is_true(),
            "messages" => turns = value,
            "tools" => tools = value,
            "tool_choice" => choice = value,
            "parallel_tool_calls" => parallel = value,
            "max_tokens" if !limit.is_null() => {}
            "max_tokens" | "max_completion_tokens" => limit = value,
            "user" | "safety_identifier" => user = value,
            "temperature" => temperature = value,
            "top_p" => top_p = value,
            "top_k" if draft.target.thinking_budget().is_none() => draft.hint(key, key, value),
            "reasoning_effort" => effort = value,
            "response_format" => format = value,
            "stop" => stops(value, draft)?,
            "n" if value.as_f64() == Some(1.0) => {}
            "n" => return unsupported("`n` above 1"),
            "modalities" if value.find("*", |it| (it.word() != "text").then_some(())).is_none() => {
            }
            "web_search_options" | "modalities" => return unsupported(format!("`{key}`")),
            "audio" | "logprobs" | "functions" | "function_call" if value.says_anything() => {
                return unsupported(format!("`{key}`"));
            }
            "frequency_penalty" | "presence_penalty" if value.as_f64() == Some(0.0) => {}
            _ => draft.drop_hint(key, value),
        }
        Ok(())
    })?;

    let limit = draft.max_tokens(limit, Some(USUAL_MAX_TOKENS))?;
    draft.require("max_tokens", "max_tokens", limit)?;
    draft.rules_out_thinking |= limit <= draft.target.thinking_budget();
    sampling(temperature, top_p, draft);
    draft.hint("user", "metadata", object! { "user_id": user }.non_empty());
    output(effort, format, draft)?;
    functions(tools, choice, parallel, draft)?;
    message_turns::write(turns, draft)
}

fn stops(stop: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
    let mut list = Array::default();
    let mut add = |stop: Json<'_>| match stop.says_anything() {
        true => {
            list.push(stop);
            Ok(())
        }
        false => unsupported("a stop sequence that is only whitespace"),
    };
    if stop.is_array() {
        stop.try_elements(add)?
    } else {
        add(stop)?
    }
    draft.require("stop", "stop_sequences", list.non_empty())
}

fn sampling(temperature: Json<'_>, top_p: Json<'_>, draft: &mut Draft<'_>) {
    // Claude cannot be steered while it thinks.
    if draft.target.thinking_budget().is_some() {
        draft.drop_hint("temperature", temperature);
        return draft.drop_hint("top_p", top_p);
    }
    if temperature.as_f64() > Some(1.0) {
        draft.dropped.add("temperature");
        draft.hint("temperature", "temperature", 1u64);
    } else {
        draft.hint("temperature", "temperature", temperature);
    }
    // Claude takes one or the other.
    match top_p.as_f64() {
        None | Some(1.0) => {}
        Some(_) if temperature.is_null() => draft.hint("top_p", "top_p", top_p),
        Some(_) => draft.dropped.add("top_p"),
    }
}

fn output(effort: Json<'_>, format: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
    let level = match effort.word() {
        _ if draft.target.refuses.contains("effort") => None,
        level @ ("low" | "medium" | "high") => Some(level),
        "minimal" => Some("low"),
        "xhigh" | "max" => Some("high"),
        _ => None,
    };
    if level != Some(effort.word()) {
        draft.drop_hint("reasoning_effort", effort);
    }
    let (config, [kind, described]) =
        (object! { "effort": level }, format.pick(["type", "json_schema"]));
    match kind.word() {
        "" | "text" => {
            draft.hint("reasoning_effort", "output_config", config.non_empty());
            Ok(())
        }
        "json_schema" => {
            let [schema, description] = described.pick(["schema", "description"]);
            draft.drop_hint("description", description);
            let schema = schema::for_messages(schema)
                .or_else(|why| unsupported(format!("an output schema with {why}")))?;
            let format = object! { "type": kind, "schema": schema };
            draft.require("response_format", "output_config", config.with("format", format))
        }
        _ => unknown("an output format", kind),
    }
}

fn functions(
    tools: Json<'_>,
    choice: Json<'_>,
    parallel: Json<'_>,
    draft: &mut Draft<'_>,
) -> Result<(), Unsupported> {
    let mut list = Array::default();
    tools.try_elements(|tool| function(tool, draft).map(|tool| list.push(tool)))?;
    if list.is_empty() {
        return Ok(());
    }
    draft.require("tools", "tools", list)?;

    let is_serial = (parallel.text() == b"false").then_some(true);
    let choice = match (choice.word(), choice.get("type").word()) {
        ("" | "auto", "") if is_serial.is_none() => return Ok(()),
        ("" | "auto", "") => {
            // A model that refuses to be forced still takes this.
            draft
                .fields
                .set("tool_choice", object! { "type": "auto", "disable_parallel_tool_use": true });
            return Ok(());
        }
        ("none", _) => {
            draft.fields.set("tool_choice", object! { "type": "none" });
            return Ok(());
        }
        ("required", _) => object! { "type": "any" },
        (_, "function") => {
            object! { "type": "tool", "name": draft.tool_name(choice.get("function").get("name"))? }
        }
        _ => return unknown("a tool choice", choice.get("type")),
    };
    draft.rules_out_thinking = true;
    draft.require("tool_choice", "tool_choice", choice.with("disable_parallel_tool_use", is_serial))
}

fn function(tool: Json<'_>, draft: &mut Draft<'_>) -> Result<Object, Unsupported> {
    let [kind, function, cache] = tool.pick(["type", "function", "cache_control"]);
    draft.has_cache_mark |= cache.is_object();
    if !function.is_object() {
        return unknown("a hosted tool", kind);
    }
    let [name, description, schema, strict] =
        function.pick(["name", "description", "parameters", "strict"]);
    let tool = object! { "name": draft.tool_name(name)?, "description": description };
    if !schema.says_anything() {
        return Ok(tool.with("input_schema", NO_PARAMETERS));
    }
    let may_be_strict = strict.is_true() && !draft.target.refuses.contains("strict");
    if let Some(Ok(closed)) = may_be_strict.then(|| schema::for_messages(schema)) {
        return Ok(tool.with("input_schema", closed).with("strict", true));
    }
    draft.drop_hint("strict", strict);
    Ok(match schema.get("type").is_null() {
        true => tool.with("input_schema", schema.without(&["type"]).with("type", "object")),
        false => tool.with("input_schema", schema),
    })
}
