//! A route as one line of text, which `explain` and `doctor` print.

use crate::gateway::Explanation;

pub fn sentence(explanation: &Explanation) -> String {
    let Explanation { target, route, rule, origin, resolved, upstreams, pac, pac_error, .. } =
        explanation;
    if let Some(error) = &explanation.dns_error {
        return format!("{target}: nowhere, as {error}\n");
    }
    let mut line = format!("{target}: {}", route.word());
    if !upstreams.is_empty() {
        line += &format!(" to {}", upstreams.join(", then "));
    }
    line += &rule
        .as_ref()
        .map_or(", as no rule matches".into(), |rule| format!(", by {rule} ({origin})"));
    if explanation.lookup.is_some() {
        line += "; its lookup had no answer";
    }
    if !resolved.is_empty() {
        let addresses: Vec<String> = resolved.iter().map(ToString::to_string).collect();
        let verb = if explanation.lookup.is_some() { "last resolved" } else { "resolves" };
        line += &format!("; it {verb} to {}", addresses.join(", "));
    }
    if let Some(answer) = pac {
        line += &format!("; the PAC script says \"{answer}\"");
    }
    if let Some(error) = pac_error {
        line += &format!("; {error}");
    }
    line + "\n"
}
