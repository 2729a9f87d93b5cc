//! Draws the dead primary's outage, with and without protection.

use maud::{Markup, html};

use crate::scenarios::Trial;

const BIN_SECONDS: f64 = 10.0;
const BINS: usize = 90;
/// Of the primary, the backup, and failure.
const COLOURS: [&str; 3] = ["#2a8f5a", "#d9930d", "#cf3b3b"];

pub(crate) fn draw(trials: &[(&str, Trial)]) -> String {
    let bottom = 50 + trials.len() * 150;
    let chart = html! {
        svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 760 " (bottom) } font-family="sans-serif" font-size="13" {
            rect width="100%" height="100%" fill="#fff" {}
            text x="20" y="22" font-weight="bold" { "A simulated ten-minute outage of the primary, under 20 agents" }
            @for ((label, x), colour) in [("primary", 520), ("backup", 600), ("failed", 680)].into_iter().zip(COLOURS) {
                rect x=(x) y="12" width="10" height="10" fill=(colour) {}
                text x=(x + 14) y="22" { (label) }
            }
            @for (row, (name, trial)) in trials.iter().enumerate() {
                g transform={ "translate(20 " (35 + row * 150) ")" } { (panel(name, trial)) }
            }
            @for minute in (0..=15).step_by(3) {
                text x=(20 + minute * 48) y=(bottom - 8) text-anchor="middle" fill="#666" font-size="11" { (minute) " min" }
            }
        }
    };
    chart.into_string() + "\n"
}

fn panel(name: &str, trial: &Trial) -> Markup {
    let mut bins = [[0_usize; 3]; BINS];
    let calls = trial.calls.lock().expect("no panic");
    for call in calls.iter() {
        bins[((call.ended / BIN_SECONDS) as usize).min(BINS - 1)][call.answered_by.unwrap_or(2)] +=
            1;
    }
    let failed: usize = bins.iter().map(|bin| bin[2]).sum();
    let primary = trial.backends[0].state();
    let wasted = primary.requests.len() - (primary.tokens / crate::backend::TOKENS) as usize;
    html! {
        text y="18" { tspan font-weight="bold" { (name) } ": " (failed) " of " (calls.len()) " calls fail; the dead primary gets " (wasted) " requests" }
        @for (index, bin) in bins.iter().enumerate() {
            @for (kind, colour) in COLOURS.iter().enumerate().filter(|(kind, _)| bin[*kind] > 0) {
                @let (top, base) = (bin[..=kind].iter().sum::<usize>() / 2, bin[..kind].iter().sum::<usize>() / 2);
                rect x=(index * 8) y=(135 - top.min(110)) width="7" height=(top - base) fill=(colour) {}
            }
        }
    }
}
