//! Reads a request.

use crate::conversation::request::{
    Call, Choice, Content, Conversation, Format, Part, Role, Thought, Tool, Unsupported, arguments,
    contents, string, unknown, unsupported,
};
use crate::wire::json::{Json, Text};

pub(in crate::conversation) fn read(request: Json<'_>) -> Result<Conversation<'_>, Unsupported> {
    let mut asked = Conversation::default();
    let [mut system, mut turns, mut thinking, mut output, mut old_format] = [Json::NULL; 5];
    request.try_fields(|key, value| {
        match key {
            "model" => asked.model = value,
            "stream" => asked.stream = value,
            "system" => system = value,
            "messages" => turns = value,
            "tools" => value.try_elements(|it| tool(it, &mut asked))?,
            "tool_choice" => choice(value, &mut asked)?,
            "max_tokens" => asked.limit = value,
            "thinking" => thinking = value,
            "output_config" => output = value,
            "output_format" => old_format = value,
            "temperature" => asked.temperature = value,
            "top_p" => asked.top_p = value,
            "top_k" => asked.top_k = value,
            "stop_sequences" => {
                let mut stops = Vec::new();
                value.elements(|it| stops.push(it));
                asked.stops = (!stops.is_empty()).then_some(("stop_sequences", stops));
            }
            "metadata" => asked.user = Some(("metadata", value.get("user_id"))),
            "container" | "mcp_servers" | "inference_geo" | "resumption"
                if value.says_anything() =>
            {
                return unsupported(format!("`{key}`"));
            }
            "compaction" | "thread" if value.is_object() => return unsupported(format!("`{key}`")),
            _ => asked.drop_hint(key, value),
        }
        Ok(())
    })?;

    let [effort, format] = asked.pick(output, ["effort", "format"]);
    reasoning(thinking, effort, &mut asked);
    let format = if format.is_null() { old_format } else { format };
    let ([kind, schema], [name, description]) = (format.pick(["type", "schema"]), [Json::NULL; 2]);
    asked.format = match kind.word() {
        _ if format.is_null() => None,
        "json_schema" => {
            Some(("output_config", Format::Schema { name, description, schema, is_strict: true }))
        }
        _ => return unknown("an output format", kind),
    };

    if !system.is_null() {
        blocks(Role::System, system, &mut asked)?;
    }
    turns.try_elements(|turn| {
        let [role, content] = asked.pick(turn, ["role", "content"]);
        match role.word() {
            "system" => blocks(Role::System, content, &mut asked),
            "user" => blocks(Role::User, content, &mut asked),
            "assistant" => blocks(Role::Assistant, content, &mut asked),
            _ => unknown("a turn", role),
        }
    })?;
    Ok(asked)
}

fn reasoning<'a>(thinking: Json<'a>, effort: Json<'a>, asked: &mut Conversation<'a>) {
    let [kind, budget] = thinking.pick(["type", "budget_tokens"]);
    asked.caller.must_think = kind.word() == "enabled";
    asked.caller.shows_reasoning =
        matches!(kind.word(), "enabled" | "adaptive") || !asked.tools.is_empty();
    match (effort.word(), budget.as_u64()) {
        ("", Some(..4_096)) => asked.effort = Some(("thinking", "low")),
        ("", Some(..16_384)) => asked.effort = Some(("thinking", "medium")),
        ("", Some(_)) => asked.effort = Some(("thinking", "high")),
        ("", None) => asked.drop_hint("thinking", thinking),
        (level, _) => asked.effort = Some(("effort", level)),
    }
}

fn blocks<'a>(role: Role, list: Json<'a>, asked: &mut Conversation<'a>) -> Result<(), Unsupported> {
    let mut parts = Vec::new();
    match list.is_array() {
        true => list.try_elements(|it| block(it, asked).map(|it| parts.push(it)))?,
        false => {
            parts.extend(contents(list, |it| content(it, asked))?.into_iter().map(Part::Content))
        }
    }
    asked.add(role, parts);
    Ok(())
}

fn block<'a>(block: Json<'a>, asked: &mut Conversation<'a>) -> Result<Part, Unsupported> {
    Ok(match block.first("type").word() {
        "tool_use" => {
            let [_, _, id, name, input] =
                asked.pick(block, ["type", "caller", "id", "name", "input"]);
            Part::Call(Call {
                id: string(id, "a tool call with no id")?,
                name: string(name, "a tool with no name")?,
                arguments: arguments(input)?,
            })
        }
        "tool_result" => {
            let [_, id, result, is_error, status] =
                asked.pick(block, ["type", "tool_use_id", "content", "is_error", "status"]);
            Part::Result {
                id: string(id, "a tool result with no id")?,
                content: contents(result, |it| content(it, asked))?,
                is_error: is_error.is_true() || status.word() == "failed",
            }
        }
        "thinking" | "redacted_thinking" => {
            let [thinking, signature] = block.pick(["thinking", "signature"]);
            Part::Thought(Thought::unmarked(thinking.into(), signature))
        }
        _ => Part::Content(content(block, asked)?),
    })
}

fn content<'a>(block: Json<'a>, asked: &mut Conversation<'a>) -> Result<Content, Unsupported> {
    let [kind, words, source, title, tool] =
        asked.pick(block, ["type", "text", "source", "title", "tool_name"]);
    let [form, url, media_type, data, inner] =
        source.pick(["type", "url", "media_type", "data", "content"]);
    let url = || {
        let text = |value| string(value, "media with no source");
        match form.word() {
            "url" => text(url),
            _ => Ok(format!("data:{};base64,{}", text(media_type)?, text(data)?)),
        }
    };
    match (kind.word(), form.word()) {
        ("text", _) => Ok(Content::text(words)),
        // Every tool is listed for the backend, whether or not it was to be loaded later.
        ("tool_reference", _) => {
            let name = string(tool, "a tool with no name")?;
            Ok(Content::Text(format!("The tool {name} is now available.").as_str().into()))
        }
        ("image", "url" | "base64") => Ok(Content::Image { url: url()?, detail: None }),
        ("document", "url" | "base64") => {
            Ok(Content::File { url: url()?, name: title.as_str().map(Into::into) })
        }
        ("document", "text" | "content") | ("search_result", _) => {
            let mut text = Text::from(title);
            text.push(r"\n\n", data);
            text.push(r"\n\n", inner);
            text.push(r"\n\n", source);
            let inner = if inner.is_null() { block.get("content") } else { inner };
            inner.try_elements(|part| match part.pick(["type", "text"]) {
                [kind, words] if kind.word() == "text" => {
                    text.push(r"\n\n", words);
                    Ok(())
                }
                [kind, _] => unknown("a document with a block", kind),
            })?;
            Ok(Content::Text(text))
        }
        _ => unknown("a block", kind),
    }
}

fn tool<'a>(tool: Json<'a>, asked: &mut Conversation<'a>) -> Result<(), Unsupported> {
    let [kind, name, description, schema, strict, callers] = asked
        .pick(tool, ["type", "name", "description", "input_schema", "strict", "allowed_callers"]);
    if !matches!(kind.word(), "" | "custom") {
        return unknown("a hosted tool", kind);
    }
    asked.tools.push(Tool::for_callers(callers, name, description, schema, strict.is_true())?);
    Ok(())
}

fn choice<'a>(choice: Json<'a>, asked: &mut Conversation<'a>) -> Result<(), Unsupported> {
    let [kind, name, is_serial] = choice.pick(["type", "name", "disable_parallel_tool_use"]);
    asked.serial = is_serial.is_true().then_some("disable_parallel_tool_use");
    asked.choice = match kind.word() {
        "" | "auto" => Choice::Auto,
        "none" => Choice::None,
        "any" => Choice::Required,
        "tool" => Choice::Tool(string(name, "a tool with no name")?),
        _ => return unknown("a tool choice", kind),
    };
    Ok(())
}
