//! Runs the node's own tools, such as `systemctl` and `nft`.

use std::io;
use std::process::{Command, Stdio};

/// Runs a command that has to succeed, and gives what it printed.
pub fn run(words: &[&str]) -> io::Result<String> {
    let mut command = Command::new(words[0]);
    // Our environment may hold the corporate password, which a service must not inherit.
    command.args(&words[1..]).env_clear().stdin(Stdio::null());
    command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    let failed = |why: &str| io::Error::other(format!("`{}` failed: {why}", words.join(" ")));
    let output = command.output().map_err(|why| failed(&why.to_string()))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        "" => Err(failed(&output.status.to_string())),
        said => Err(failed(said)),
    }
}
