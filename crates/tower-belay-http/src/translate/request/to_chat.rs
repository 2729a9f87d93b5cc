//! A messages request, as a chat completion.

use super::{Draft, Unsupported, chat_turns, schema, unknown, unsupported};
use crate::wire::json::{Array, Json, Object, object};

const MOST_STOPS: usize = 4;
const LONGEST_USER: usize = 64;

pub(super) fn write(request: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
    let [
        mut system,
        mut turns,
        mut tools,
        mut choice,
        mut limit,
        mut thinking,
        mut output,
        mut format,
    ] = [Json::NULL; 8];
    request.try_fields(|key, value| {
        match key {
            "model" | "stream" => draft.fields.set(key, value),
            "system" => system = value,
            "messages" => turns = value,
            "tools" => tools = value,
            "tool_choice" => choice = value,
            "max_tokens" => limit = value,
            "thinking" => thinking = value,
            "output_config" => output = value,
            "output_format" => format = value,
            "temperature" | "top_p" => draft.hint(key, key, value),
            "stop_sequences" => stops(value, draft)?,
            "metadata" => match value.get("user_id") {
                user if user.word().len() > LONGEST_USER => draft.dropped.add(key),
                user => draft.hint(key, "user", user),
            },
            "container" | "mcp_servers" | "inference_geo" if value.says_anything() => {
                return unsupported(format!("`{key}`"));
            }
            _ => draft.drop_hint(key, value),
        }
        Ok(())
    })?;

    let target = draft.target;
    let is_new = match target.quirks.takes_max_completion_tokens {
        true => !target.refuses.contains("max_completion_tokens"),
        false => target.refuses.contains("max_tokens"),
    };
    let limit = draft.max_tokens(limit, None)?;
    draft.require(
        "max_tokens",
        if is_new { "max_completion_tokens" } else { "max_tokens" },
        limit,
    )?;

    let [effort, newer_format] = output.pick(["effort", "format"]);
    reasoning(thinking, effort, draft);
    answer_format(if newer_format.is_null() { format } else { newer_format }, draft)?;
    let has_tools = functions(tools, choice, draft)?;
    draft.context.shows_reasoning |= has_tools;
    chat_turns::write(system, turns, draft)?;
    if draft.is_prefill && has_tools && target.quirks.refuses_prefill_with_tools {
        return unsupported("a prefill together with tools");
    }
    Ok(())
}

fn stops(list: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
    let mut count = 0;
    list.elements(|_| count += 1);
    if count > MOST_STOPS {
        return unsupported("more than four stop sequences");
    }
    draft.require("stop_sequences", "stop", (count > 0).then_some(list))
}

fn reasoning(thinking: Json<'_>, effort: Json<'_>, draft: &mut Draft<'_>) {
    let [kind, budget] = thinking.pick(["type", "budget_tokens"]);
    draft.context.must_think = kind.word() == "enabled";
    draft.context.shows_reasoning = matches!(kind.word(), "enabled" | "adaptive");
    match (effort.word(), budget.as_u64()) {
        ("low" | "medium" | "high", _) => draft.hint("effort", "reasoning_effort", effort),
        ("", Some(..4_096)) => draft.hint("thinking", "reasoning_effort", "low"),
        ("", Some(..16_384)) => draft.hint("thinking", "reasoning_effort", "medium"),
        ("", Some(_)) => draft.hint("thinking", "reasoning_effort", "high"),
        ("", None) => draft.drop_hint("thinking", thinking),
        _ => {
            draft.dropped.add("effort");
            draft.hint("effort", "reasoning_effort", "high");
        }
    }
}

fn answer_format(format: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
    let [kind, schema] = format.pick(["type", "schema"]);
    match kind.word() {
        _ if format.is_null() => Ok(()),
        "json_schema" => {
            let format =
                object! { "name": "answer", "schema": schema, "strict": strict(schema, draft) };
            draft.require(
                "output_config",
                "response_format",
                object! { "type": kind, "json_schema": format },
            )
        }
        _ => unknown("an output format", kind),
    }
}

fn strict(schema: Json<'_>, draft: &mut Draft<'_>) -> Option<bool> {
    if schema::is_strict(schema) && !draft.target.refuses.contains("strict") {
        return Some(true);
    }
    draft.dropped.add("strict");
    None
}

/// Says whether there are any.
fn functions(
    tools: Json<'_>,
    choice: Json<'_>,
    draft: &mut Draft<'_>,
) -> Result<bool, Unsupported> {
    let mut functions = Array::default();
    tools.try_elements(|tool| {
        const KNOWN: [&str; 5] = ["type", "name", "description", "input_schema", "strict"];
        let [kind, name, description, schema, is_strict] = tool.pick(KNOWN);
        if !matches!(kind.word(), "" | "custom") {
            return unknown("a hosted tool", kind);
        }
        tool.fields(|key, value| match String::from_utf8_lossy(key) {
            key if KNOWN.contains(&&*key) => {}
            key => draft.drop_hint(&key, value),
        });
        let function = object! {
            "name": draft.tool_name(name)?,
            "description": description,
            "parameters": schema,
            "strict": is_strict.is_true().then(|| strict(schema, draft)),
        };
        functions.push(function_of(function));
        Ok(())
    })?;
    if functions.is_empty() {
        return Ok(false);
    }
    draft.require("tools", "tools", functions)?;

    let [kind, name, is_serial] = choice.pick(["type", "name", "disable_parallel_tool_use"]);
    match kind.word() {
        "" | "auto" => {}
        "none" => draft.require("tool_choice", "tool_choice", "none")?,
        "any" => draft.require("tool_choice", "tool_choice", "required")?,
        "tool" => {
            let named = function_of(object! { "name": draft.tool_name(name)? });
            draft.require("tool_choice", "tool_choice", named)?;
        }
        _ => return unknown("a tool choice", kind),
    }
    draft.require(
        "disable_parallel_tool_use",
        "parallel_tool_calls",
        is_serial.is_true().then_some(false),
    )?;
    Ok(true)
}

pub(super) fn function_of(function: Object) -> Object {
    object! { "type": "function", "function": function }
}
