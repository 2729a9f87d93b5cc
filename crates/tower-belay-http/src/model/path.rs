//! What the path of a request to a model means.

/// Whether a path of a model's API makes a job or an object that lasts, rather than an answer.
pub(crate) fn manages_state(path: &str) -> bool {
    const LASTING: &[&str] = &[
        "assistants",
        "async-invoke",
        "asyncBatchEmbedContent",
        "batch",
        "batchGenerateContent",
        "batchPredictionJobs",
        "batches",
        "cachedContents",
        "containers",
        "conversations",
        "evals",
        "files",
        "fine-tunes",
        "fine_tuning",
        "model-customization-jobs",
        "model-invocation-job",
        "threads",
        "tunedModels",
        "tuningJobs",
        "uploads",
        "vector_stores",
        "videos",
    ];
    // A deployment can have any name, and a tuned model answers under its collection's path.
    const ANSWERS: &[&str] =
        &["/completions", "/embeddings", ":generateContent", ":streamGenerateContent"];
    !ANSWERS.iter().any(|ending| path.ends_with(ending))
        && path.split(['/', ':']).any(|segment| LASTING.contains(&segment))
}

/// Whether it belongs to Anthropic's API, whose SDKs add `/v1` to the base URL themselves.
pub(crate) fn is_messages(path: &str) -> bool {
    path.strip_prefix("/messages").is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The id in a path such as `/v1/responses/resp_1/cancel`.
pub(crate) fn stored_id(path: &str) -> Option<&str> {
    const COLLECTIONS: &[&str] = &["responses", "conversations", "files", "batches", "threads"];
    const ACTIONS: &[&str] = &["", "compact", "input_tokens", "runs"];
    let mut segments = path.split('/').skip_while(|segment| !COLLECTIONS.contains(segment));
    segments.nth(1).filter(|id| !ACTIONS.contains(id) && !path.ends_with("/completions"))
}

/// Whether it counts a prompt's tokens, or is about a response that has been paid for already.
pub(crate) fn is_free(path: &str) -> bool {
    let counts = ["/count_tokens", "/responses/input_tokens", ":countTokens"]
        .iter()
        .any(|it| path.ends_with(it));
    counts || (path.contains("/responses/") && stored_id(path).is_some())
}

/// Whether a healthy backend may well answer it with a 404.
pub(crate) fn is_optional(path: &str) -> bool {
    is_free(path) || path.ends_with("/responses/compact") || path.ends_with("/v1/completions")
}

/// Where the model's name is in a path of Gemini's own API, such as `/v1beta/models/NAME:generateContent`.
pub(crate) fn gemini_model(path: &str) -> Option<std::ops::Range<usize>> {
    const METHODS: &[&str] = &["generateContent", "streamGenerateContent", "countTokens"];
    let (before, method) = path.rsplit_once(':')?;
    let start = before.rfind("/models/").filter(|_| METHODS.contains(&method))? + "/models/".len();
    Some(start..before.len())
}
