//! `node.files`: whether the node's files could be read.

use crate::doctor::finding::{Check, Finding};
use crate::node::inventory::Inventory;
use crate::text::listed;

/// Covers every file that has been asked for so far.
pub fn files(node: &mut Inventory) -> Finding {
    let problems = node.take_problems();
    let message = format!("not everything was examined: {}", listed(&problems));
    if problems.iter().any(|problem| problem.denied) {
        Check::NodeFiles.warning(message, "run doctor as root")
    } else if !problems.is_empty() {
        Check::NodeFiles.warning(message, "mend the file: its own program has to read it too")
    } else if node.programs.is_empty() {
        Check::NodeFiles
            .ok("found no service of a Kubernetes distribution, containerd, CRI-O or Docker")
    } else {
        let names = listed(node.programs.iter().map(|program| program.name()));
        Check::NodeFiles.ok(format_args!("read the settings of {names}"))
    }
}
