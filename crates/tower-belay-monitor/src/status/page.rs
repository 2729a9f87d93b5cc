use humantime::format_rfc3339_seconds;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use tower_belay::Limit;

use super::{BackendStatus, BudgetStatus, CallCounts, Doubt, MonitorStatus, ToolStatus};
use crate::Incident;
use crate::board::in_units;
use crate::time::in_words;
use crate::traffic::PERIODS;

impl MonitorStatus {
    /// One self-contained page with no scripts. It reloads itself every 5 s.
    pub fn to_html(&self) -> String {
        let lasting = self.incidents.iter().filter(|incident| !incident.recovering);
        let (class, verdict) = match lasting.clone().map(|incident| incident.lasted_seconds).max() {
            Some(longest) => {
                let plural = if lasting.clone().count() == 1 { "" } else { "s" };
                let more = match self.incidents.len() - lasting.clone().count() {
                    0 => String::new(),
                    count => format!(", and {count} recovering"),
                };
                (
                    "failed",
                    format!(
                        "{} incident{plural}, for {}{more}",
                        lasting.count(),
                        in_words(longest)
                    ),
                )
            }
            None if self.is_partial => ("primary", "Your spending".into()),
            None if self.incidents.is_empty() => ("primary", "No incidents".into()),
            None => ("fallback", "Recovering".into()),
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                meta http-equiv="refresh" content="5";
                title { (verdict) }
                style { (PreEscaped(include_str!("page.css"))) }
                h1 class=(class) { (verdict) }
                @for it in &self.incidents { (incident(it)) }
                @if self.notices_lost > 0 { p { b.failed { (self.notices_lost) " alerts could not be delivered." } } }
                @if !self.in_doubt.is_empty() {
                    h2 { "Side effects to check" }
                    table { @for it in &self.in_doubt { (doubt(it)) } }
                }
                @for it in &self.tools { (tool(it, self.money_unit)) }
                @if self.tools.is_empty() && !self.is_partial { p { "No calls yet." } }
                @if !self.budgets.is_empty() {
                    h2 { "Budgets" }
                    table { @for it in &self.budgets { (spend(it, self.money_unit)) } }
                }
                p.quiet { br; "As of " (format_rfc3339_seconds(self.time)) }
            }
        };
        page.into_string()
    }
}

fn incident(incident: &Incident) -> Markup {
    html! {
        article.fallback[incident.recovering] {
            p { b { (incident) } }
            p { "Since " (format_rfc3339_seconds(incident.since)) ". " (incident.who_answers().unwrap_or_default()) }
            p.quiet { (incident.detail) }
        }
    }
}

fn doubt(doubt: &Doubt) -> Markup {
    html! {
        tr { td { (format_rfc3339_seconds(doubt.time)) } td { (doubt.tool) } td.quiet { (doubt.detail) } }
    }
}

fn tool(tool: &ToolStatus, money_unit: u64) -> Markup {
    let percent =
        |rate: Option<f64>| rate.map_or("none".into(), |rate| format!("{:.1}%", rate * 100.0));
    let total = |count: fn(&CallCounts) -> u64| tool.traffic.iter().map(count).sum::<u64>();
    html! {
        h2 { (tool.name) }
        p {
            "Callers saw " b { (percent(tool.failure_rate)) } " fail; without protection, "
            (percent(tool.failure_rate_unprotected)) " would have."
        }
        (chart(&tool.traffic))
        p.axis.quiet {
            span { "15 minutes ago" }
            span {
                b.primary { "■ " } (total(|it| it.primary)) " primary "
                b.fallback { "■ " } (total(|it| it.fallback)) " fallback "
                b.failed { "■ " } (total(|it| it.failed)) " failed"
            }
            span { "now" }
        }
        table {
            tr.quiet { th { "Backend" } th { "Breaker" } th { "Answers in" } th { "Next probe" } th { "Latest failure" } }
            @for it in &tool.backends { (backend(it, money_unit)) }
        }
    }
}

fn chart(periods: &[CallCounts]) -> Markup {
    let tallest = periods.iter().map(CallCounts::calls).max().unwrap_or(0).max(1);
    html! {
        svg viewBox={ "0 0 " (PERIODS) " " (tallest) } preserveAspectRatio="none" role="img" aria-label="Recent calls" {
            @for (x, it) in periods.iter().enumerate() {
                @let bars = [("failed", it.calls()), ("fallback", it.primary + it.fallback), ("primary", it.primary)];
                @for (class, height) in bars.into_iter().filter(|(_, height)| *height > 0) {
                    rect class=(class) x=(x) y=(tallest - height) width="0.85" height=(height) {}
                }
            }
        }
    }
}

fn backend(backend: &BackendStatus, money_unit: u64) -> Markup {
    let BackendStatus { queued, held_back, hedges, spills, .. } = backend;
    let load =
        [(queued, "waiting"), (held_back, "held back"), (hedges, "hedges"), (spills, "passed on")];
    html! {
        tr {
            td {
                (backend.name)
                @for (count, what) in load.iter().filter(|(count, _)| **count > 0) { div.quiet { (count) " " (what) } }
                @if backend.tokens > 0 { div.quiet { (rounded(backend.tokens)) " tokens" } }
                @if backend.money > 0 { div.quiet { "cost " (in_units(backend.money, Limit::Money, money_unit)) } }
            }
            td {
                b class=(backend.state) { (backend.state.as_str().replace('_', "-")) }
                @for key in backend.open_keys.iter().take(5) { div.quiet { (key) } }
            }
            td {
                @if let Some((median, slow)) = backend.median_ms.zip(backend.p95_ms) {
                    (short_time(median)) div.quiet { "95% in " (short_time(slow)) }
                }
            }
            td {
                @match backend.next_probe_seconds {
                    Some(0) => "at the next call",
                    Some(seconds) => { "in " (in_words(seconds)) }
                    None => {}
                }
            }
            td.quiet { (backend.last_error.as_deref().unwrap_or_default()) }
        }
    }
}

fn spend(spend: &BudgetStatus, money_unit: u64) -> Markup {
    let amount = |amount| in_units(amount, spend.resource, money_unit);
    html! {
        tr {
            td { (spend.name) }
            @if let Some(limit) = spend.limit {
                td { (amount(spend.spent)) " of " (amount(limit)) " " (spend.resource) }
                td width="40%" { meter value=(spend.spent) max=(limit) high=(limit / 5 * 4) optimum="0" {} }
            } @else {
                td colspan="2" { (amount(spend.spent)) " " (spend.resource) ", no limit" }
            }
        }
    }
}

fn short_time(millis: u64) -> String {
    match millis {
        ..1_000 => format!("{millis} ms"),
        1_000..60_000 => format!("{:.1} s", millis as f64 / 1e3),
        _ => in_words(millis / 1_000),
    }
}

fn rounded(count: u64) -> String {
    match count {
        ..10_000 => count.to_string(),
        10_000..1_000_000 => format!("{} thousand", count / 1_000),
        _ => format!("{:.1} million", count as f64 / 1e6),
    }
}
