use tower_belay::Usage;

use crate::*;

#[test]
fn a_200_is_read_for_flaws_and_errors() {
    check(include_str!("answers.txt"));
}

#[test]
fn usage_includes_cached_input_and_reasoning_once() {
    let usage = Usage::new(100, 30);
    for (body, expected) in [
        (
            r#"{"usage":{"prompt_tokens":100,"completion_tokens":30,"prompt_tokens_details":{"cached_tokens":60,"cache_write_tokens":5}}}"#,
            usage.with_cache(60, 5),
        ),
        (
            r#"{"usage":{"prompt_tokens":100,"completion_tokens":30,"prompt_cache_hit_tokens":60}}"#,
            usage.with_cache(60, 0),
        ),
        (
            r#"{"usage":{"input_tokens":100,"output_tokens":30,"input_tokens_details":{"cached_tokens":60}}}"#,
            usage.with_cache(60, 0),
        ),
        (
            r#"{"usage":{"input_tokens":35,"output_tokens":30,"cache_read_input_tokens":60,"cache_creation_input_tokens":5}}"#,
            usage.with_cache(60, 5),
        ),
        (
            r#"{"usageMetadata":{"promptTokenCount":90,"toolUsePromptTokenCount":10,"candidatesTokenCount":10,"thoughtsTokenCount":20,"cachedContentTokenCount":60}}"#,
            usage.with_cache(60, 0),
        ),
        (
            r#"{"usage":{"inputTokens":35,"outputTokens":30,"cacheReadInputTokens":60,"cacheWriteInputTokens":5}}"#,
            usage.with_cache(60, 5),
        ),
        (
            r#"{"usage":{"input_tokens":100,"output_tokens":30,"prompt_tokens_details":{"cached_tokens":0}}}"#,
            usage,
        ),
        (r#"{"usage":{"prompt_tokens":100,"completion_tokens":5,"total_tokens":130}}"#, usage),
        (
            r#"{"usage":{"prompt_tokens":100,"completion_tokens":30,"total_tokens":130,"completion_tokens_details":{"reasoning_tokens":25}}}"#,
            usage,
        ),
        (
            r#"{"usage":{"input_tokens":10,"output_tokens":5,"iterations":[{"type":"compaction","input_tokens":90,"output_tokens":25},{"type":"message","input_tokens":10,"output_tokens":5}]}}"#,
            usage,
        ),
        (
            r#"{"usage":{"input_tokens":100,"output_tokens":30,"input_tokens_details":{"cache_write_tokens":40}}}"#,
            usage.with_cache(0, 40),
        ),
        (r#"{"prompt_eval_count":100,"eval_count":30}"#, usage),
        (r#"{"x_groq":{"usage":{"prompt_tokens":100,"completion_tokens":30}}}"#, usage),
        (r#"{"choices":[{"usage":{"prompt_tokens":100,"completion_tokens":30}}]}"#, usage),
    ] {
        assert_eq!(
            read("compatible", 200, &[JSON], body).unwrap().usage(),
            Some(expected),
            "{body}"
        );
    }
    let headers =
        [("x-amzn-bedrock-input-token-count", "100"), ("x-amzn-bedrock-output-token-count", "30")];
    assert_eq!(read("bedrock", 200, &headers, "{}").unwrap().usage(), Some(usage));
}

#[test]
fn an_error_under_a_200_keeps_its_usage() {
    let body = r#"{"error":{"code":502},"usage":{"prompt_tokens":7,"completion_tokens":2}}"#;
    assert_eq!(read("openrouter", 200, &[JSON], body).unwrap_err().usage(), Some(Usage::new(7, 2)));
}
