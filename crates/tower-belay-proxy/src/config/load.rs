//! Reads the file, and the files that it names.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};

use super::{Config, Secret};

impl Config {
    pub(crate) fn load(path: &Path) -> anyhow::Result<Self> {
        let mut config = Self::parse(&read_text(path)?, path.parent().unwrap_or(path))?;
        let needs_file = config.has_long_limit() && config.redis.is_none();
        config.budget.default_state_file = needs_file.then(|| path.with_extension("state.json"));
        Ok(config)
    }

    /// Paths in `text` are relative to `folder`.
    pub(crate) fn parse(text: &str, folder: &Path) -> anyhow::Result<Self> {
        let document = toml::Deserializer::parse(text).map_err(|it| explain(text, &it, ""))?;
        let mut config: Self = serde_path_to_error::deserialize(document)
            .map_err(|it| explain(text, it.inner(), &format!("{}: ", it.path())))?;
        config.budget.state_file = config.budget.state_file.map(|file| folder.join(file));
        for (name, backend) in &mut config.backends {
            let Some(file) = &backend.api_key_file else { continue };
            ensure!(
                backend.api_key_env.is_empty(),
                "backends.{name}: give api_key_env or api_key_file, not both"
            );
            // The path is not repeated, as it may be the key itself.
            let key = read_key(&folder.join(file));
            backend.api_key_env.push(key.with_context(|| format!("backends.{name}.api_key_file"))?);
        }
        config.check()?;
        Ok(config)
    }
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = std::fs::read(path).context("cannot be read")?;
    let (text, _, garbled) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!garbled && !text.contains('\0'), "is not UTF-8 text; save it as UTF-8");
    Ok(text.into())
}

fn read_key(path: &Path) -> anyhow::Result<Secret> {
    let value = read_text(path)?.trim().to_owned();
    ensure!(
        !value.is_empty() && !value.contains(char::is_whitespace),
        "must hold one key, and nothing else"
    );
    Ok(Secret { value })
}

/// toml's own message quotes the line, which may hold a key.
fn explain(text: &str, error: &toml::de::Error, key: &str) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let number = before.matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default().trim();
    let route = line.strip_prefix("[routes.").and_then(|rest| Some(rest.split_once(']')?.0.trim()));
    let needs_quotes = |name: &&str| {
        !name.contains(['"', '\''])
            && !name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it))
    };
    match route.filter(needs_quotes) {
        Some(name) => anyhow!(
            "line {}: this route's name needs quotes: write [routes.\"{name}\"]",
            number + 1
        ),
        None => anyhow!("line {}: {key}{}", number + 1, error.message()),
    }
}
