//! The crate's folders import in one direction.

use std::fs;
use std::path::Path;

const FOLDERS: [&str; 14] = [
    "wire",
    "dialect",
    "model",
    "conversation",
    "translate",
    "resume",
    "repair",
    "inspect",
    "client",
    "mcp",
    "relay",
    "server",
    "adapters",
    "grpc",
];

fn imports(folder: &Path, found: &mut Vec<(String, String)>) {
    for path in fs::read_dir(folder).expect("a folder").map(|entry| entry.expect("an entry").path())
    {
        if path.is_dir() {
            imports(&path, found);
            continue;
        }
        let text = fs::read_to_string(&path).expect("source");
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        let names = code.flat_map(|line| line.split("crate::").skip(1));
        let first_name = |rest: &str| rest.chars().take_while(char::is_ascii_alphabetic).collect();
        found.extend(names.map(|rest| (path.display().to_string(), first_name(rest))));
    }
}

#[test]
fn each_folder_imports_only_from_itself_and_those_before_it() {
    for (index, folder) in FOLDERS.iter().enumerate() {
        let mut found = Vec::new();
        imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(folder), &mut found);
        assert!(!found.is_empty());
        found.retain(|(_, name)| name != "testing" && !FOLDERS[..=index].contains(&&**name));
        assert_eq!(found, []);
    }
}
