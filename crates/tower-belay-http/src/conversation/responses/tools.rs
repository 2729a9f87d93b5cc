//! Reads a request's tools. Each becomes a function with one name.

use super::echo::{Shape, ToolKind};
use crate::conversation::request::{
    Choice, Conversation, Tool, Unsupported, string, unknown, unsupported,
};
use crate::wire::json::Json;

/// The one argument of a function that stands for a tool that takes free text.
pub(super) const INPUT: &str = "input";
const ONE_STRING: &[u8] = br#"{"type":"object","properties":{"input":{"type":"string","description":"The tool's whole input, as plain text."}},"required":["input"],"additionalProperties":false}"#;
pub(super) const SEARCH: &str = "tool_search";

pub(super) fn flat_name(namespace: Json<'_>, name: Json<'_>) -> Result<String, Unsupported> {
    let name = string(name, "a tool with no name")?;
    Ok(namespace
        .as_str()
        .filter(|it| !it.is_empty())
        .map(|it| format!("{it}__{name}"))
        .unwrap_or(name))
}

/// Adds a `list` of tools, and gives their names.
pub(super) fn add<'a>(
    list: Json<'a>,
    asked: &mut Conversation<'a>,
) -> Result<Vec<String>, Unsupported> {
    let mut names = Vec::new();
    list.try_elements(|tool| {
        let [kind, name, description, inner] = tool.pick(["type", "name", "description", "tools"]);
        if kind.word() != "namespace" {
            return one(tool, Json::NULL, asked).map(|name| names.extend(name));
        }
        let first = asked.tools.len();
        inner.try_elements(|tool| one(tool, name, asked).map(|name| names.extend(name)))?;
        // It may be long, so the model is told it once.
        if let Some(tool) = asked.tools.get_mut(first).filter(|_| description.has_text()) {
            let text = tool.description.get_or_insert_default();
            text.append(r"\n\n", &format!("About the tools in {}: ", name.word()).as_str().into());
            text.push("", description);
        }
        Ok(())
    })?;
    Ok(names)
}

fn one<'a>(
    tool: Json<'a>,
    namespace: Json<'_>,
    asked: &mut Conversation<'a>,
) -> Result<Option<String>, Unsupported> {
    let kind = match tool.first("type").word() {
        "function" => ToolKind::Function,
        "custom" => ToolKind::Custom,
        SEARCH if tool.get("execution").word() == "client" => ToolKind::Search,
        // Clients offer these unasked, and a model can answer without them.
        hosted if hosted.starts_with("web_search") || hosted == SEARCH => {
            asked.dropped.add(if hosted == SEARCH { SEARCH } else { "web_search" });
            return Ok(None);
        }
        _ => return unknown("a hosted tool", tool.get("type")),
    };
    let [_, _, name, description, parameters, strict, format, callers] = asked.pick(
        tool,
        [
            "type",
            "execution",
            "name",
            "description",
            "parameters",
            "strict",
            "format",
            "allowed_callers",
        ],
    );
    let name = if kind == ToolKind::Search { Json::trusted(br#""tool_search""#) } else { name };
    let schema = if kind == ToolKind::Custom { Json::trusted(ONE_STRING) } else { parameters };
    let mut tool = Tool::for_callers(callers, name, description, schema, strict.is_true())?;
    if let [syntax, grammar] = format.pick(["syntax", "definition"])
        && grammar.has_text()
    {
        let text = tool.description.get_or_insert_default();
        let rule = format!("The input must match this {} grammar:\n", syntax.word());
        text.append(r"\n\n", &rule.as_str().into());
        text.push("", grammar);
        asked.dropped.add("grammar");
    }

    let flat = flat_name(namespace, name)?;
    let name = std::mem::replace(&mut tool.name, flat.clone());
    let shape = Shape { namespace: namespace.as_str().map(Into::into), name, kind };
    match asked.caller.echo.shapes.get(&flat) {
        Some(known) if *known != shape => return unsupported("two tools that would have one name"),
        // A search may find a tool again.
        Some(_) => {}
        None => {
            asked.caller.echo.shapes.insert(flat.clone(), shape);
            asked.tools.push(tool);
        }
    }
    Ok(Some(flat))
}

/// Call it once all the tools are known.
pub(super) fn choose(choice: Json<'_>, asked: &mut Conversation) -> Result<(), Unsupported> {
    let name_of = |tool: Json<'_>| flat_name(tool.get("namespace"), tool.get("name"));
    let [kind, mode, allowed] = choice.pick(["type", "mode", "tools"]);
    if kind.word() == "allowed_tools" {
        let mut names = std::collections::HashSet::new();
        allowed.elements(|tool| names.extend(name_of(tool)));
        asked.tools.retain(|it| names.contains(&it.name));
    }
    asked.choice = match (choice.word(), kind.word(), mode.word()) {
        _ if choice.is_null() => Choice::Auto,
        ("auto", ..) | (_, "allowed_tools", "auto") => Choice::Auto,
        ("none", ..) | (_, "allowed_tools", "none") => Choice::None,
        ("required", ..) | (_, "allowed_tools", "required") if asked.tools.is_empty() => {
            return unsupported("a hosted tool that is forced");
        }
        ("required", ..) | (_, "allowed_tools", "required") => Choice::Required,
        (_, "function" | "custom", _) => Choice::Tool(name_of(choice)?),
        _ => return unknown("a forced tool", kind),
    };
    Ok(())
}
