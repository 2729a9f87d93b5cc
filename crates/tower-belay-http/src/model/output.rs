//! All the ways in which a request limits its output, and how to lower them.

use std::ops::Range;

use tower_belay::spend::OutputLimit;

use super::request::count;
use crate::wire::json::Json;
use crate::wire::splice::Edit;

/// A request with more limits than this is not edited.
const MOST_FIELDS: usize = 16;
/// Anthropic refuses a smaller budget for thinking.
const LEAST_THINKING: u64 = 1_024;

const LIMITS: &[&str] = &[
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "max_tokens_to_sample",
    "max_gen_len",
    "maxOutputTokens",
    "maxTokens",
    "maxTokenCount",
    "n_predict",
    "num_predict",
];
const ANSWERS: &[&str] = &["n", "n_cmpl", "best_of", "candidateCount", "candidate_count"];
const THINKING: &[&str] = &["budget_tokens", "thinkingBudget", "thinking_budget"];
/// The objects that such fields may be in.
const PLACES: &[&str] = &[
    "options",
    "parameters",
    "sampling_params",
    "generationConfig",
    "generation_config",
    "inferenceConfig",
    "textGenerationConfig",
    "additionalModelRequestFields",
    "thinking",
    "thinkingConfig",
    "thinking_config",
    "reasoning",
    "reasoning_config",
];

/// Where an API takes its limit: the end of its path, the object, and the names that it obeys.
const APIS: &[(&str, &str, &[&str])] = &[
    ("/chat/completions", "", &["max_tokens", "max_completion_tokens"]),
    ("/completions", "", &["max_tokens"]),
    ("/responses", "", &["max_output_tokens"]),
    ("/messages", "", &["max_tokens"]),
    (":generateContent", "generationConfig", &["maxOutputTokens", "max_output_tokens"]),
    (":streamGenerateContent", "generationConfig", &["maxOutputTokens", "max_output_tokens"]),
    ("/converse", "inferenceConfig", &["maxTokens"]),
    ("/api/chat", "options", &["num_predict"]),
    ("/api/generate", "options", &["num_predict"]),
    ("/completion", "", &["n_predict", "max_tokens"]),
];

/// The field in which one API takes its limit on output.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    place: &'static str,
    pub(crate) names: &'static [&'static str],
}

impl Home {
    pub(crate) fn of(path: &str) -> Option<Self> {
        let api = APIS.iter().find(|it| path.ends_with(it.0) && !super::path::manages_state(path));
        api.map(|&(_, place, names)| Self { place, names })
    }
}

#[derive(Debug, PartialEq)]
struct Field {
    place: &'static str,
    name: &'static str,
    value: Value,
    range: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Value {
    Tokens(u64),
    /// A negative number, to llama.cpp and Ollama.
    Unlimited,
    Unset,
    /// A budget for thinking, which is part of the output.
    Thinking(u64),
    Least(u64),
    /// It is one of the places. It is an object that has fields, or else is empty or null.
    Place {
        has_fields: bool,
    },
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Output {
    fields: Vec<Field>,
    has_too_many: bool,
    largest: Option<u64>,
    answers: u64,
    prompts: u64,
}

impl Output {
    /// Takes in one of the request's own fields.
    pub(super) fn read(&mut self, key: &[u8], value: Json<'_>, text: &[u8]) {
        if key == b"prompt" {
            // Each of several prompts gets answers of its own. A list of numbers is one prompt.
            value.elements(|it| self.prompts += u64::from(it.as_u64().is_none()));
        }
        self.read_in("", key, value, text, 0);
    }

    fn read_in(&mut self, place: &'static str, key: &[u8], json: Json<'_>, text: &[u8], depth: u8) {
        let among = |names: &[&'static str]| names.iter().copied().find(|it| it.as_bytes() == key);
        let is_thinking =
            among(THINKING).is_some() || (place == "reasoning" && key == b"max_tokens");
        let (name, value) = if is_thinking {
            let Some(tokens) = count(json) else { return };
            ("", Value::Thinking(tokens))
        } else if let Some(name) = among(LIMITS) {
            self.largest = self.largest.max(count(json));
            let other = if json.is_null() { Value::Unset } else { Value::Unlimited };
            (name, count(json).map_or(other, Value::Tokens))
        } else if key == b"min_tokens" {
            ("", Value::Least(count(json).unwrap_or(0)))
        } else if among(ANSWERS).is_some() {
            return self.answers = self.answers.max(count(json).unwrap_or(0));
        } else if let Some(name) = among(PLACES).filter(|_| depth < 2) {
            let (name, mut has_fields) =
                (if name == "generation_config" { "generationConfig" } else { name }, false);
            json.fields(|key, value| {
                has_fields = true;
                self.read_in(name, key, value, text, depth + 1);
            });
            (name, Value::Place { has_fields })
        } else {
            return;
        };
        self.has_too_many |= self.fields.len() == MOST_FIELDS;
        if !self.has_too_many {
            self.fields.push(Field { place, name, value, range: json.range_in(text) });
        }
    }

    /// The largest limit that it names, for each answer.
    pub(crate) fn largest(&self) -> Option<u64> {
        self.largest
    }

    pub(crate) fn answers(&self) -> u64 {
        self.answers.max(1).saturating_mul(self.prompts.max(1))
    }

    /// Whether it has a field that the API obeys. A server may ignore any other.
    pub(crate) fn is_limited_at(&self, home: Home) -> bool {
        self.fields.iter().any(|it| it.is_at(home) && it.value != Value::Unset)
    }

    /// What it allows, unless that cannot be lowered.
    pub(super) fn limit(&self, home: Home) -> Option<OutputLimit> {
        let is_limited =
            self.is_limited_at(home) && self.fields.iter().all(|it| it.value != Value::Unlimited);
        let before = self.fields.iter().map(|it| match it.value {
            Value::Thinking(tokens) => tokens.min(LEAST_THINKING),
            Value::Least(tokens) => tokens,
            _ => 0,
        });
        let limit = OutputLimit::new(self.largest.filter(|_| is_limited));
        (!self.has_too_many).then(|| limit.after(before.max().unwrap_or(0)).answers(self.answers()))
    }

    /// The edits that lower each of its limits to `tokens`.
    pub(crate) fn lower(&self, tokens: u64) -> Vec<Edit> {
        let thinking = (tokens / 4 * 3).max(LEAST_THINKING);
        let lowered = self.fields.iter().filter_map(|it| match it.value {
            Value::Tokens(own) if own > tokens => Some((it, tokens)),
            Value::Unlimited => Some((it, tokens)),
            Value::Thinking(own) if own > thinking => Some((it, thinking)),
            _ => None,
        });
        lowered.map(|(it, tokens)| Edit::new(it.range.clone(), tokens.to_string())).collect()
    }

    /// The edit that adds a limit called `name` to a request whose first field is at `start`.
    pub(super) fn add(&self, (home, name): (Home, &str), tokens: u64, start: usize) -> Edit {
        let find =
            |place, name| self.fields.iter().rfind(|it| (it.place, it.name) == (place, name));
        let field = format!("\"{name}\":{tokens}");
        match (find(home.place, name), find("", home.place).filter(|_| !home.place.is_empty())) {
            (Some(unset), _) => Edit::new(unset.range.clone(), tokens.to_string()),
            (_, Some(Field { value: Value::Place { has_fields: true }, range, .. })) => {
                Edit::new(range.start + 1..range.start + 1, field + ",")
            }
            (_, Some(empty)) => Edit::new(empty.range.clone(), format!("{{{field}}}")),
            _ if home.place.is_empty() => Edit::new(start..start, field + ","),
            _ => Edit::new(start..start, format!("\"{}\":{{{field}}},", home.place)),
        }
    }
}

impl Field {
    fn is_at(&self, home: Home) -> bool {
        self.place == home.place && home.names.contains(&self.name)
    }
}
