//! Reads a request.

use crate::conversation::request::{
    Call, Choice, Content, Conversation, Format, Part, Role, Thought, Tool, Unsupported, arguments,
    contents, string, unknown, unsupported,
};
use crate::conversation::seal::SIGNATURES;
use crate::wire::json::{Json, Text};

pub(in crate::conversation) fn read(request: Json<'_>) -> Result<Conversation<'_>, Unsupported> {
    let mut asked = Conversation::default();
    request.try_fields(|key, value| {
        match key {
            _ if value.is_null() => {}
            "model" => asked.model = value,
            "stream" => asked.stream = value,
            "stream_options" => asked.caller.shows_usage = value.get("include_usage").is_true(),
            "messages" => value.try_elements(|it| turn(it, &mut asked))?,
            "tools" => value.try_elements(|it| tool(it, &mut asked))?,
            "tool_choice" => asked.choice = choice(value)?,
            "parallel_tool_calls" => {
                asked.serial = value.is_false().then_some("parallel_tool_calls")
            }
            "max_tokens" if !asked.limit.is_null() => {}
            "max_tokens" | "max_completion_tokens" => asked.limit = value,
            "user" | "safety_identifier" => asked.user = Some(("user", value)),
            "temperature" => asked.temperature = value,
            "top_p" => asked.top_p = value,
            "top_k" => asked.top_k = value,
            "reasoning_effort" => asked.effort = Some(("reasoning_effort", value.word())),
            "response_format" => {
                asked.format = Format::of_openai(value, value.get("json_schema"))?
                    .map(|it| ("response_format", it))
            }
            "stop" => {
                let mut stops = Vec::from_iter(value.is_string().then_some(value));
                value.elements(|it| stops.push(it));
                asked.stops = (!stops.is_empty()).then_some(("stop", stops));
            }
            "n" if value.as_f64() == Some(1.0) => {}
            "n" => return unsupported("`n` above 1"),
            "modalities" if value.find("*", |it| (it.word() != "text").then_some(())).is_none() => {
            }
            "web_search_options" | "modalities" => return unsupported(format!("`{key}`")),
            "audio" | "logprobs" | "functions" | "function_call" | "moderation"
                if value.says_anything() =>
            {
                return unsupported(format!("`{key}`"));
            }
            "frequency_penalty" | "presence_penalty" if value.as_f64() == Some(0.0) => {}
            _ => asked.drop_hint(key, value),
        }
        Ok(())
    })?;
    Ok(asked)
}

fn turn<'a>(turn: Json<'a>, asked: &mut Conversation<'a>) -> Result<(), Unsupported> {
    let [role, content, calls, answers, reasoning, signatures, refusal, audio, old_call] = asked
        .pick(
            turn,
            [
                "role",
                "content",
                "tool_calls",
                "tool_call_id",
                "reasoning_content",
                SIGNATURES,
                "refusal",
                "audio",
                "function_call",
            ],
        );
    if audio.says_anything() || old_call.says_anything() {
        return unsupported("a turn with `audio` or `function_call`");
    }
    let content = contents(content, |it| part(it, asked))?;
    match role.word() {
        "system" | "developer" => asked.add(Role::System, content.into_iter().map(Part::Content)),
        "user" => asked.add(Role::User, content.into_iter().map(Part::Content)),
        "tool" => {
            let id = string(answers, "a tool result with no id")?;
            asked.add(Role::User, [Part::Result { id, content, is_error: false }]);
        }
        "assistant" => {
            let [words, lines] = [reasoning, signatures].map(|it| it.as_str().unwrap_or_default());
            let thoughts = Thought::from_lines(&words, &lines)
                .unwrap_or_else(|| vec![Thought { text: reasoning.into(), ..Thought::default() }]);
            let refusal = refusal.has_text().then(|| Content::text(refusal));
            let mut parts = Vec::from_iter(thoughts.into_iter().map(Part::Thought));
            parts.extend(content.into_iter().chain(refusal).map(Part::Content));
            calls.try_elements(|it| call(it).map(|it| parts.push(Part::Call(it))))?;
            asked.add(Role::Assistant, parts);
        }
        _ => return unknown("a turn", role),
    }
    Ok(())
}

fn part<'a>(part: Json<'a>, asked: &mut Conversation<'a>) -> Result<Content, Unsupported> {
    let [kind, words, refusal, image, file] =
        asked.pick(part, ["type", "text", "refusal", "image_url", "file"]);
    match kind.word() {
        "text" => Ok(Content::text(words)),
        "refusal" => Ok(Content::text(refusal)),
        "image_url" if image.is_string() => Content::image(image, Json::NULL),
        "image_url" => {
            let [url, detail] = asked.pick(image, ["url", "detail"]);
            Content::image(url, detail)
        }
        "file" => {
            let [data, name] = file.pick(["file_data", "filename"]);
            Content::file(data, name)
        }
        _ => unknown("a part", kind),
    }
}

fn call(call: Json<'_>) -> Result<Call, Unsupported> {
    let [id, kind, function] = call.pick(["id", "type", "function"]);
    if !function.is_object() {
        return unknown("a tool call", kind);
    }
    let [name, written] = function.pick(["name", "arguments"]);
    Ok(Call {
        name: string(name, "a tool with no name")?,
        id: string(id, "a tool call with no id")?,
        arguments: arguments(written)?,
    })
}

fn tool<'a>(tool: Json<'a>, asked: &mut Conversation<'a>) -> Result<(), Unsupported> {
    let [kind, function] = asked.pick(tool, ["type", "function"]);
    if !function.is_object() {
        return unknown("a tool", kind);
    }
    let [name, description, schema, strict] =
        asked.pick(function, ["name", "description", "parameters", "strict"]);
    asked.tools.push(Tool {
        name: string(name, "a tool with no name")?,
        description: Text::from(description).non_empty(),
        schema,
        is_strict: strict.is_true(),
    });
    Ok(())
}

fn choice(choice: Json<'_>) -> Result<Choice, Unsupported> {
    match (choice.word(), choice.get("type").word()) {
        ("auto", _) => Ok(Choice::Auto),
        ("none", _) => Ok(Choice::None),
        ("required", _) => Ok(Choice::Required),
        (_, "function") => {
            string(choice.get("function").get("name"), "a tool with no name").map(Choice::Tool)
        }
        _ => unknown("a tool choice", choice.get("type")),
    }
}
