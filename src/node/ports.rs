//! Which program listens on a TCP port.

use std::fs;
use std::path::PathBuf;

/// The names of the processes that listen on `port`. Only root sees those of other users.
pub fn holders(port: u16) -> Vec<String> {
    const LISTEN: &str = "0A";
    let tables: String =
        ["/proc/net/tcp", "/proc/net/tcp6"].iter().flat_map(fs::read_to_string).collect();
    let socket = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTEN, _, _, _, _, _, inode, ..] => local
            .ends_with(&format!(":{port:04X}"))
            .then(|| PathBuf::from(format!("socket:[{inode}]"))),
        _ => None,
    };
    let sockets: Vec<_> = tables.lines().filter_map(socket).collect();
    let list = |directory: PathBuf| {
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let holds = |process: &PathBuf| {
        list(process.join("fd")).any(|it| it.read_link().is_ok_and(|to| sockets.contains(&to)))
    };
    let names =
        list("/proc".into()).filter(holds).flat_map(|it| fs::read_to_string(it.join("comm")));
    let mut names: Vec<_> = names.map(|name| name.trim().escape_debug().to_string()).collect();
    names.dedup();
    names
}
