//! Compiles and runs the Rust code in the manual.
#![cfg(doctest)]

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(#[doc = include_str!($path)] mod $name {})*
    };
}

pages! {
    readme: "../README.md",
    tutorial: "tutorial.md",
    layers: "layers.md",
    stacking: "stacking.md",
    traffic: "traffic.md",
    failures: "failures.md",
    http: "http.md",
    rescue: "rescue.md",
    runner: "runner.md",
    translation: "translation.md",
    agents: "agents.md",
    monitoring: "monitoring.md",
    fleet: "fleet.md",
    testing: "testing.md",
}
