//! Writes streams, and reads them as a strict client would.

use serde_json::{Value, json};

use crate::conversation::Codec;

pub(crate) fn sse(events: &[Value]) -> Vec<u8> {
    let write = |event: &Value| match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None if event == "[DONE]" => "data: [DONE]\n\n".into(),
        None => format!("data: {event}\n\n"),
    };
    events.iter().map(write).collect::<String>().into()
}

/// The whole answer that a stream amounts to. It panics at anything out of order.
pub(crate) fn assemble(api: Codec, stream: &[u8]) -> Value {
    let events =
        str::from_utf8(stream).unwrap().split_terminator("\n\n").filter(|it| !it.starts_with(':'));
    match api {
        Codec::Chat => chat(events.map(|it| it.strip_prefix("data: ").unwrap()).collect()),
        Codec::Messages => message(events),
        Codec::Responses => response(events),
    }
}

fn append(whole: &mut Value, piece: &Value) {
    if let Some(piece) = piece.as_str() {
        *whole = (whole.as_str().unwrap_or_default().to_owned() + piece).into();
    }
}

fn chat(mut chunks: Vec<&str>) -> Value {
    assert_eq!(chunks.pop(), Some("[DONE]"));
    let (mut answer, mut message, mut calls) = (json!({}), json!({}), Vec::new());
    for chunk in chunks.into_iter().map(|it| serde_json::from_str::<Value>(it).unwrap()) {
        assert!(answer["id"].is_null() || answer["id"] == chunk["id"], "a second id");
        (answer["id"], answer["usage"]) = (chunk["id"].clone(), chunk["usage"].clone());
        let Some(choice) = chunk["choices"].get(0) else { continue };
        assert!(answer["finish_reason"].is_null(), "more after the ending");
        answer["finish_reason"] = choice["finish_reason"].clone();
        for (key, piece) in
            choice["delta"].as_object().unwrap().iter().filter(|(_, it)| it.is_string())
        {
            append(&mut message[key], piece);
        }
        for piece in choice["delta"]["tool_calls"].as_array().into_iter().flatten() {
            let index = piece["index"].as_u64().unwrap() as usize;
            assert_eq!(index == calls.len(), piece["id"].is_string());
            calls.extend(
                piece.get("id").map(|id| json!({ "id": id, "type": "function", "function": {} })),
            );
            ["name", "arguments"].iter().for_each(|key| {
                append(&mut calls[index]["function"][key], &piece["function"][key])
            });
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
        message["content"] = message["content"].as_str().filter(|it| !it.is_empty()).into();
    }
    message["refusal"] = message["refusal"].take();
    answer["message"] = message;
    answer
}

fn message<'a>(events: impl Iterator<Item = &'a str>) -> Value {
    let (mut message, mut blocks, mut open, mut has_ended) =
        (Value::Null, Vec::new(), None::<Value>, false);
    for (name, data) in
        events.map(|it| it.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap())
    {
        let event: Value = serde_json::from_str(data).unwrap();
        assert!(
            event["type"] == name && !has_ended && message.is_null() == (name == "message_start")
        );
        assert!(event["index"].is_null() || event["index"] == blocks.len(), "{event}");
        match name {
            "message_start" => message = event["message"].clone(),
            "content_block_start" => assert_eq!(open.replace(event["content_block"].clone()), None),
            "content_block_delta" => {
                let pieces =
                    event["delta"].as_object().unwrap().iter().filter(|(key, _)| *key != "type");
                pieces.for_each(|(key, piece)| append(&mut open.as_mut().unwrap()[key], piece));
            }
            "content_block_stop" => {
                let mut block = open.take().unwrap();
                if let Some(Value::String(input)) =
                    block.as_object_mut().unwrap().remove("partial_json")
                {
                    block["input"] = serde_json::from_str(&input).unwrap();
                }
                blocks.push(block);
            }
            "message_delta" => {
                assert!(message["stop_reason"].is_null() && open.is_none());
                (message["stop_reason"], message["usage"]) =
                    (event["delta"]["stop_reason"].clone(), event["usage"].clone());
            }
            _ => has_ended = name == "message_stop",
        }
    }
    assert!(has_ended);
    message["content"] = blocks.into();
    message
}

fn response<'a>(events: impl Iterator<Item = &'a str>) -> Value {
    let (mut first, mut last) = (Value::Null, Value::Null);
    let (mut items, mut open, mut text) = (Vec::<Value>::new(), None::<Value>, None::<Value>);
    let events = events
        .map(|it| it.strip_prefix("event: response.").unwrap().split_once("\ndata: ").unwrap());
    for (number, (name, data)) in events.enumerate() {
        let event: Value = serde_json::from_str(data).unwrap();
        assert!(
            event["type"] == format!("response.{name}") && event["sequence_number"] == number,
            "{event}"
        );
        assert!(last.is_null() && first.is_null() == (name == "created"), "{event}");
        assert!(event["output_index"].is_null() || event["output_index"] == items.len(), "{event}");
        assert!(
            event["item_id"].is_null() || event["item_id"] == open.as_ref().unwrap()["id"],
            "{event}"
        );
        match name {
            "created" => first = event["response"].clone(),
            "output_item.added" => assert_eq!(open.replace(event["item"].clone()), None),
            "content_part.added" => assert_eq!(text.replace("".into()), None),
            "output_text.delta" => append(text.as_mut().unwrap(), &event["delta"]),
            "output_text.done" => assert_eq!(text.as_ref(), Some(&event["text"])),
            "content_part.done" => assert_eq!(text.take().as_ref(), Some(&event["part"]["text"])),
            "output_item.done" => {
                assert!(open.take().unwrap()["id"] == event["item"]["id"] && text.is_none());
                items.push(event["item"].clone());
            }
            "completed" | "incomplete" => last = event["response"].clone(),
            _ => {}
        }
    }
    assert!(
        open.is_none() && last["id"] == first["id"] && last["output"] == json!(items),
        "{last}"
    );
    last
}
