//! Writes a request's settings and tools.

use super::turns;
use crate::conversation::draft::Draft;
use crate::conversation::request::{Choice, Conversation, Format, Tool, Unsupported, unsupported};
use crate::conversation::schema;
use crate::wire::json::{Array, Json, Object, Verbatim, object};

/// This API needs a limit, and every model takes this one.
const USUAL_MAX_TOKENS: u64 = 4_096;

pub(in crate::conversation) fn write(
    asked: &Conversation,
    draft: &mut Draft,
) -> Result<(), Unsupported> {
    let limit = draft.limit(asked.limit, asked.generous_limit.or(Some(USUAL_MAX_TOKENS)))?;
    draft.require("max_tokens", "max_tokens", limit)?;
    draft.rules_out_thinking |= limit <= draft.target.thinking_budget();
    if let Some((name, stops)) = &asked.stops {
        if !stops.iter().all(|it| it.says_anything()) {
            return unsupported("a stop sequence that is only whitespace");
        }
        draft.require(name, "stop_sequences", Array::from_iter(stops))?;
    }
    sampling(asked, draft);
    if let Some((name, user)) = asked.user {
        draft.hint(name, "metadata", object! { "user_id": user }.non_empty());
    }
    if let Some(name) = asked.cache_mark {
        draft.hint(name, "cache_control", object! { "type": "ephemeral" });
    }
    output(asked, draft)?;
    tools(asked, draft)?;
    turns::write(&asked.turns, draft)
}

fn sampling(&Conversation { temperature, top_p, top_k, .. }: &Conversation, draft: &mut Draft) {
    // Claude cannot be steered while it thinks.
    if draft.target.thinking_budget().is_some() {
        let hints = [("temperature", temperature), ("top_p", top_p), ("top_k", top_k)];
        return hints.into_iter().for_each(|(name, value)| draft.drop_hint(name, value));
    }
    draft.hint("top_k", "top_k", top_k);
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

fn output(asked: &Conversation, draft: &mut Draft) -> Result<(), Unsupported> {
    let (effort, level) = draft.effort(asked).unwrap_or_default();
    let level = match level {
        "" => None,
        "low" | "medium" | "high" | "xhigh" | "max" => Some(level),
        _ => {
            draft.dropped.add(effort);
            (level == "minimal").then_some("low")
        }
    };
    let config = object! { "effort": level };
    match &asked.format {
        None => {
            draft.hint(effort, "output_config", config.non_empty());
            Ok(())
        }
        Some((_, Format::AnyObject)) => unsupported("an output format of type `json_object`"),
        Some((name, Format::Schema { schema, description, .. })) => {
            draft.drop_hint("description", *description);
            let schema = schema::for_messages(*schema)
                .or_else(|why| unsupported(format!("an output schema with {why}")))?;
            let format = object! { "type": "json_schema", "schema": schema };
            draft.require(name, "output_config", config.with("format", format))
        }
    }
}

fn tools(asked: &Conversation, draft: &mut Draft) -> Result<(), Unsupported> {
    if asked.tools.is_empty() {
        return Ok(());
    }
    let tools = Array::from_iter(asked.tools.iter().map(|it| tool(it, draft)));
    draft.require("tools", "tools", tools)?;

    let serial =
        |choice: Object| choice.with("disable_parallel_tool_use", asked.serial.map(|_| true));
    let forced = match &asked.choice {
        Choice::Required => object! { "type": "any" },
        Choice::Tool(name) => object! { "type": "tool", "name": draft.names.encode(name) },
        // A model that refuses to be forced still takes these.
        Choice::None => {
            draft.fields.set("tool_choice", object! { "type": "none" });
            return Ok(());
        }
        Choice::Auto => {
            draft
                .fields
                .set("tool_choice", asked.serial.map(|_| serial(object! { "type": "auto" })));
            return Ok(());
        }
    };
    draft.rules_out_thinking = true;
    draft.require("tool_choice", "tool_choice", serial(forced))
}

fn tool(tool: &Tool, draft: &mut Draft) -> Object {
    let head = object! { "name": draft.names.encode(&tool.name), "description": &tool.description };
    let parameters = draft.parameters(tool.schema);
    let may_be_strict = tool.is_strict && !draft.refuses("strict");
    if let Some(Ok(closed)) =
        may_be_strict.then(|| schema::for_messages(Json::trusted(&parameters)))
    {
        return head.with("input_schema", closed).with("strict", true);
    }
    tool.is_strict.then(|| draft.dropped.add("strict"));
    head.with("input_schema", Verbatim(&parameters))
}
