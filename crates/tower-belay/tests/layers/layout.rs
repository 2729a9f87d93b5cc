//! The crates' modules import in one direction, and no crate leans on another's hidden items.

use std::fs;
use std::path::{Path, PathBuf};

/// A module may import from itself and from earlier groups, so no layer knows another.
const GROUPS: [&[&str]; 6] = [
    &["keyed", "macros", "setting", "sync", "testing", "util"],
    &["failure"],
    &["call"],
    &["health"],
    &[
        "admission",
        "balance",
        "breaker",
        "budget",
        "classify",
        "fallback",
        "json",
        "process",
        "repair",
        "retry",
        "spend",
        "timeout",
    ],
    &["stack"],
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

fn group_of(module: &str) -> Option<usize> {
    GROUPS.iter().position(|group| group.contains(&module))
}

#[test]
fn imports_point_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut imports = 0;
    for path in sources(&root).into_iter().filter(|path| *path != root.join("lib.rs")) {
        let within = path.strip_prefix(&root).unwrap().with_extension("");
        let module = within.iter().next().unwrap().to_str().unwrap();
        let own = group_of(module).unwrap_or_else(|| panic!("{module} is in no group"));
        let depth = within.iter().filter(|part| *part != "mod").count();
        let text = fs::read_to_string(&path).unwrap();
        for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            let climbs_out = line.starts_with("use ") && line.contains(&"super::".repeat(depth));
            assert!(!climbs_out, "{path:?} leaves its module through `super`");
            for rest in line.split("crate::").skip(1) {
                // A name that the root exports again is in no group, so it cannot hide an import.
                let name = rest.split(|it: char| !it.is_alphanumeric()).next().unwrap();
                let is_earlier =
                    group_of(name).is_some_and(|group| group < own || own == 0 && group == 0);
                assert!(name == module || is_earlier, "{path:?} imports `{rest}`");
                imports += 1;
            }
        }
    }
    assert!(imports > 100, "only {imports} imports were found");
}

/// The names in the first segment of a path, or in a list such as `{A, b}`.
fn first_names(path: &str) -> impl Iterator<Item = &str> {
    let is_name = |it: char| it.is_alphanumeric() || it == '_';
    let end = if path.starts_with('{') { path.find('}') } else { path.find(|it| !is_name(it)) };
    path[..end.unwrap_or(path.len())].split(move |it| !is_name(it)).filter(|it| !it.is_empty())
}

#[test]
fn the_other_crates_modules_import_only_from_those_listed_before_them() {
    for name in ["fleet", "http", "monitor"] {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tower-belay-{name}/src"));
        let top = fs::read_to_string(root.join("lib.rs")).unwrap();
        let declared =
            top.lines().filter_map(|it| it.trim_start_matches("pub ").strip_prefix("mod "));
        let modules = Vec::from_iter(declared.map(|it| it.trim_end_matches(';')));
        let exports = top.split("pub use ").skip(1).filter_map(|it| it.split_once("::"));
        let exports = Vec::from_iter(
            exports.flat_map(|(module, rest)| first_names(rest).map(move |it| (it, module))),
        );
        let place = |name: &str| {
            let module = exports.iter().find(|it| it.0 == name).map_or(name, |it| it.1);
            modules.iter().position(|it| *it == module)
        };
        assert!(modules.len() > 10);
        for path in sources(&root) {
            let within = path.strip_prefix(&root).unwrap().with_extension("");
            let Some(own) = place(within.iter().next().unwrap().to_str().unwrap()) else {
                continue;
            };
            let text = fs::read_to_string(&path).unwrap();
            let code =
                String::from_iter(text.lines().filter(|it| !it.trim_start().starts_with("//")));
            for import in code.split("crate::").skip(1).flat_map(first_names) {
                assert!(
                    import == "testing" || place(import) <= Some(own),
                    "{path:?} imports `{import}`"
                );
            }
        }
    }
}

#[test]
fn no_crate_has_a_hidden_item_for_another_to_use() {
    let files = sources(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    let hides =
        |path: &&PathBuf| fs::read_to_string(path).unwrap().contains(concat!("doc(", "hidden)"));
    assert_eq!(files.iter().find(hides), None);
}
