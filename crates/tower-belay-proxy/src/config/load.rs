//! Reads the file, and the files that it names.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};

use super::{Config, Secret};

impl Config {
    pub(crate) fn load(path: &Path) -> anyhow::Result<Self> {
        let mut config = Self::parse(&read_text(path)?, path.parent().unwrap_or(path))?;
        if config.redis.is_some() || config.budget.state_file.is_some() {
            return Ok(config);
        }
        let file = path.with_extension("state.json");
        if config.has_long_limit() || file.exists() {
            config.budget.default_state_file = Some(file);
        } else if !config.tools.is_empty() && path.is_file() {
            config.budget.notes_file = Some(file.with_added_extension("notes"));
        }
        Ok(config)
    }

    /// Paths in `text` are relative to `folder`.
    pub(crate) fn parse(text: &str, folder: &Path) -> anyhow::Result<Self> {
        let document = toml::Deserializer::parse(text).map_err(|it| explain(text, &it, ""))?;
        let mut config: Self = serde_path_to_error::deserialize(document)
            .map_err(|it| explain(text, it.inner(), &format!("{}: ", it.path())))?;
        config.budget.state_file = config.budget.state_file.map(|file| folder.join(file));
        for (name, backend) in &mut config.backends {
            let Some(file) = &mut backend.api_key_file else { continue };
            *file = folder.join(&*file);
            ensure!(
                backend.api_key_env.is_empty(),
                "backends.{name}: give api_key_env or api_key_file, not both"
            );
            // The path is not repeated, as it may be the key itself.
            let key = read_key(file);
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

/// It may be written as a line of a shell's or a `.env` file.
pub(crate) fn read_key(path: &Path) -> anyhow::Result<Secret> {
    let text = read_text(path)?;
    let is_a_name =
        |it: &str| it.trim_end().chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it));
    // A key in base64 can end in `=` too.
    let is_setting = |(name, value): &(&str, &str)| {
        let is_a_variable = name.trim_end().chars().all(|it| it.is_ascii_uppercase() || it == '_');
        is_a_name(name) && (is_a_variable || !value.trim_matches('=').is_empty())
    };
    let line = unquoted(text.trim()).trim_start_matches("export ");
    let value = unquoted(line.split_once('=').filter(is_setting).map_or(line, |it| it.1.trim()));
    ensure!(!value.is_empty(), "holds no key");
    if let Some(odd) = value.chars().find(|it| !it.is_ascii_graphic() || "\"'`".contains(*it)) {
        anyhow::bail!("must hold one key, and nothing else, but has {odd:?}");
    }
    Ok(Secret { value: value.into() })
}

fn unquoted(text: &str) -> &str {
    ['"', '\'']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .unwrap_or(text)
}

/// toml's own message quotes the line, which may hold a key.
fn explain(text: &str, error: &toml::de::Error, key: &str) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let number = before.matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default().trim_ascii();
    let route = line.strip_prefix("[routes.").and_then(|rest| Some(rest.split_once(']')?.0.trim()));
    let needs_quotes = |name: &str| {
        !name.contains(['"', '\''])
            && !name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it))
    };
    let cause = match (key.is_empty().then(|| pasted_by_mistake(line)).flatten(), route) {
        (Some(cause), _) => cause.into(),
        (_, Some(name)) if needs_quotes(name) => {
            format!("this route's name needs quotes: write [routes.\"{name}\"]")
        }
        _ => format!("{key}{}", without_string(error.message())),
    };
    anyhow!("line {}: {cause}", number + 1)
}

/// Word processors and web pages put these in, and they look like what TOML wants.
fn pasted_by_mistake(line: &str) -> Option<&'static str> {
    let before_comment = line.split('#').next()?;
    before_comment.chars().find_map(|it| match it {
        '“' | '”' | '‘' | '’' => Some("it has curly quotes; write straight ones"),
        '\u{a0}' => Some("it has a non-breaking space; write an ordinary one"),
        _ => None,
    })
}

/// serde quotes a string that is in the wrong place, as a header with a key may be.
fn without_string(message: &str) -> String {
    let rest = message.strip_prefix("invalid type: string \"");
    match rest.and_then(|it| it.rsplit_once("\", expected ")) {
        Some((_, expected)) => format!("invalid type: a string, expected {expected}"),
        None => message.into(),
    }
}
