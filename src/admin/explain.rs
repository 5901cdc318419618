//! A route as one line of text, which `explain` and `doctor` print.

use crate::gateway::Explanation;

pub fn sentence(explanation: &Explanation) -> String {
    let Explanation { target, route, rule, origin, resolved, upstreams, pac, pac_error } =
        explanation;
    let mut line = format!("{target}: {}", route.word());
    if !upstreams.is_empty() {
        line += &format!(" to {}", upstreams.join(", then "));
    }
    line += &rule
        .as_ref()
        .map_or(", as no rule matches".into(), |rule| format!(", by {rule} ({origin})"));
    if !resolved.is_empty() {
        let addresses: Vec<String> = resolved.iter().map(ToString::to_string).collect();
        line += &format!("; it resolves to {}", addresses.join(", "));
    }
    if let Some(answer) = pac {
        line += &format!("; the PAC script says \"{answer}\"");
    }
    if let Some(error) = pac_error {
        line += &format!("; {error}");
    }
    line + "\n"
}
