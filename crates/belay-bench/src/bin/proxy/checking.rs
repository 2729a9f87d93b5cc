//! What it costs to check a healthy answer against its request.

use serde_json::{Value, json};

use crate::requests::{code_prompt, request};
use crate::server::Server;

pub(crate) fn measure(server: &Server) -> anyhow::Result<()> {
    let ask = |route: &str, answers: u8| {
        let mut body = code_prompt();
        (body["model"], body["n"], body["tools"]) =
            (json!(route), json!(answers), (0..50).map(tool).collect());
        request("call", &body)
    };
    // A request for two answers is read and charged like any other, and its answer is not checked.
    let requests = [ask("smart", 2), ask("smart", 1), ask("rescued", 1)];
    let [unchecked, checked, rescued] =
        crate::median_micros(requests.each_ref().map(|it| (server, &it[..])), 100)?;
    println!(
        "\n| 400 KiB and 50 tools, answered by a call | Processor time | Added |\n|---|--:|--:|"
    );
    for (name, micros) in [
        ("not checked", unchecked),
        ("checked, as on defaults", checked),
        ("with `repair` and `unstick`", rescued),
    ] {
        println!("| {name} | {micros:.0} µs | {:.0}% |", 100.0 * (micros / unchecked - 1.0));
    }
    Ok(())
}

fn tool(number: usize) -> Value {
    let text = json!({ "type": "string", "description": "What to look for. ".repeat(5) });
    let properties =
        json!({ "path": text, "pattern": text, "limit": { "type": "integer", "minimum": 1 } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["path"] });
    let (name, description) = (format!("tool_{number}"), "Reads a file. ".repeat(20));
    json!({ "type": "function", "function": { "name": name, "description": description, "parameters": parameters } })
}
