//! Reads a request.

use super::tools::{self, INPUT, SEARCH, flat_name};
use crate::conversation::request::{
    Call, Content, Conversation, Format, Part, Role, Thought, Turn, Unsupported, arguments,
    contents, string, unknown, unsupported,
};
use crate::wire::json::{Json, Object, Text, Write};

/// These callers set no limit, and end their turn at an answer that reaches one.
const GENEROUS_LIMIT: u64 = 32_000;
/// In items before its result.
const FURTHEST_CALL: usize = 512;
/// No request has so many.
const MOST_FIELDS: usize = 256;

pub(in crate::conversation) fn read(request: Json<'_>) -> Result<Conversation<'_>, Unsupported> {
    let mut asked =
        Conversation { generous_limit: Some(GENEROUS_LIMIT), ..Conversation::default() };
    let ([mut instructions, mut input, mut choice], mut fields) = ([Json::NULL; 3], Vec::new());
    request.try_fields(|key, value| {
        fields.extend((fields.len() < MOST_FIELDS).then(|| (key.to_owned(), value)));
        match key {
            _ if value.is_null() => {}
            "model" => asked.model = value,
            "stream" => asked.stream = value,
            "instructions" => instructions = value,
            "input" => input = value,
            "tools" => _ = tools::add(value, &mut asked)?,
            "tool_choice" => choice = value,
            "parallel_tool_calls" => {
                asked.serial = value.is_false().then_some("parallel_tool_calls")
            }
            "max_output_tokens" => asked.limit = value,
            "user" | "safety_identifier" => asked.user = Some(("user", value)),
            "temperature" => asked.temperature = value,
            "top_p" => asked.top_p = value,
            "reasoning" => {
                let [effort, summary] = asked.pick(value, ["effort", "summary"]);
                asked.caller.shows_reasoning = summary.has_text();
                asked.effort = effort.has_text().then(|| ("effort", effort.word()));
            }
            "text" => {
                let [described] = asked.pick(value, ["format"]);
                asked.format = Format::of_openai(described, described)?.map(|it| ("text", it));
            }
            "previous_response_id"
            | "conversation"
            | "prompt"
            | "background"
            | "moderation"
            | "context_management"
                if value.says_anything() =>
            {
                return unsupported(format!("`{key}`"));
            }
            "top_logprobs" if value.as_u64() > Some(0) => return unsupported("`top_logprobs`"),
            "top_logprobs" | "frequency_penalty" | "presence_penalty"
                if value.as_f64() == Some(0.0) => {}
            "truncation" if value.word() == "disabled" => {}
            _ => asked.drop_hint(key, value),
        }
        Ok(())
    })?;

    for (role, words) in [(Role::System, instructions), (Role::User, input)] {
        if words.is_string() {
            asked.add(role, [Part::Content(Content::text(words))]);
        }
    }
    input.try_elements(|it| item(it, &mut asked))?;
    tools::choose(choice, &mut asked)?;
    asked.caller.echo.keep(&fields);
    Ok(asked)
}

fn item<'a>(item: Json<'a>, asked: &mut Conversation<'a>) -> Result<(), Unsupported> {
    let kind = item.first("type");
    let (role, part) = match kind.word() {
        "" if item.first("role").is_null() => {
            return unsupported("an item that a provider has stored");
        }
        "item_reference" => return unsupported("an item that a provider has stored"),
        "" | "message" => return message(item, asked),
        "additional_tools" => return tools::add(item.get("tools"), asked).map(drop),
        "tool_search_call" | "tool_search_output" if item.get("execution").word() == "server" => {
            return unknown("a hosted item", kind);
        }
        "function_call" | "custom_tool_call" | "tool_search_call" => {
            (Role::Assistant, Part::Call(call(item, asked)?))
        }
        "function_call_output" | "custom_tool_call_output" | "tool_search_output" => {
            let [id, output, found, ..] = asked.pick(
                item,
                ["call_id", "output", "tools", "type", "id", "status", "execution", "name"],
            );
            let mut content = contents(output, |it| part(it, asked))?;
            if found.is_array() {
                let names = tools::add(found, asked)?.join(", ");
                content.push(Content::Text(
                    format!("The tools that were found: [{names}]").as_str().into(),
                ));
            }
            let id = string(id, "a tool result with no id")?;
            add_result(id, content, asked);
            return Ok(());
        }
        "reasoning" => {
            let ([summary, sealed], mut text) =
                (item.pick(["summary", "encrypted_content"]), Text::default());
            summary.each("*/text", &mut |it| text.push("", it));
            (Role::Assistant, Part::Thought(Thought::unmarked(text, sealed)))
        }
        _ => return unknown("an item", kind),
    };
    asked.add(role, [part]);
    Ok(())
}

/// Only this API lets the assistant speak again while a call awaits its result, so a late one moves up.
fn add_result(id: String, content: Vec<Content>, asked: &mut Conversation) {
    let has_call = |turn: &Turn| matches!(&turn.parts[..], [Part::Call(call)] if call.id == id);
    let back = asked.turns.iter().rev().take(FURTHEST_CALL).position(has_call).unwrap_or(0);
    let since = &asked.turns[asked.turns.len() - back..];
    let others = since.iter().skip_while(|it| it.role == Role::Assistant);
    let overtaken = others.skip_while(|it| it.role != Role::Assistant).count();
    let turn =
        Turn { role: Role::User, parts: vec![Part::Result { id, content, is_error: false }] };
    asked.turns.insert(asked.turns.len() - overtaken, turn);
}

fn message<'a>(item: Json<'a>, asked: &mut Conversation<'a>) -> Result<(), Unsupported> {
    let [role, content, ..] = asked.pick(item, ["role", "content", "type", "id", "status"]);
    let role = match role.word() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        _ => return unknown("a turn", role),
    };
    let content = contents(content, |it| part(it, asked))?;
    asked.add(role, content.into_iter().map(Part::Content));
    Ok(())
}

fn part<'a>(part: Json<'a>, asked: &mut Conversation<'a>) -> Result<Content, Unsupported> {
    let [kind, words, refusal, image, detail, data, url, name] = asked.pick(
        part,
        ["type", "text", "refusal", "image_url", "detail", "file_data", "file_url", "filename"],
    );
    match kind.word() {
        "input_text" | "output_text" | "text" => Ok(Content::text(words)),
        "refusal" => Ok(Content::text(refusal)),
        "input_image" => Content::image(image, detail),
        "input_file" => Content::file(if data.is_null() { url } else { data }, name),
        _ => unknown("a part", kind),
    }
}

fn call<'a>(item: Json<'a>, asked: &mut Conversation<'a>) -> Result<Call, Unsupported> {
    let [kind, id, namespace, name, written, input, ..] = asked.pick(
        item,
        ["type", "call_id", "namespace", "name", "arguments", "input", "id", "status", "execution"],
    );
    let id = string(id, "a tool call with no id")?;
    Ok(match kind.word() {
        "tool_search_call" => Call { id, name: SEARCH.into(), arguments: arguments(written)? },
        "custom_tool_call" => {
            let wrapped = Object::default().with(INPUT, Text::from(input)).to_json();
            Call {
                id,
                name: flat_name(namespace, name)?,
                arguments: arguments(Json::trusted(&wrapped))?,
            }
        }
        _ => Call { id, name: flat_name(namespace, name)?, arguments: arguments(written)? },
    })
}
