//! What it costs to check a healthy answer against its request.

use serde_json::{Value, json};

use crate::requests::{code_prompt, request};
use crate::server::Server;

pub(crate) fn measure(server: &Server) -> anyhow::Result<()> {
    let ask = |route: &str, field: &str| {
        let mut body = code_prompt();
        (body["model"], body[field]) = (json!(route), (0..50).map(tool).collect());
        request("call", &body)
    };
    // Under another name the tools are as many bytes, and give nothing to check against.
    let requests = [ask("smart", "spare"), ask("smart", "tools"), ask("rescued", "tools")];
    let [unchecked, checked, rescued] =
        crate::median_micros(requests.each_ref().map(|it| (server, &it[..])), 100)?;
    println!(
        "\n| 400 KiB and 50 tools, answered by a call | Processor time | Added |\n|---|--:|--:|"
    );
    for (name, micros) in [
        ("with nothing to check against", unchecked),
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
