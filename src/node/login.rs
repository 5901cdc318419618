//! The proxy variables that the node's files give to people who log in.

use std::path::{Path, PathBuf};

use super::files::Files;
use super::paths::PROFILE;
use super::proxy_variables::{LISTS, ProxyVariables};
use super::shell::Shell;
use super::variables::assignment;

const PAM_ENVIRONMENT: &str = "/etc/environment";
/// SUSE exports what this file sets only if it also says `PROXY_ENABLED="yes"`.
const SUSE: &str = "/etc/sysconfig/proxy";
/// Marks what only a running shell could work out. No real variable can hold this character.
const UNKNOWN: &str = "\0";

/// The variables of each file by itself, in the order of a login. setup's own script is left out.
pub fn proxy_variables(files: &mut Files) -> Vec<ProxyVariables> {
    let scripts = files.list("/etc/profile.d").into_iter().filter(|name| name.ends_with(".sh"));
    let scripts = scripts.map(|name| Path::new("/etc/profile.d").join(name));
    let shared = [PAM_ENVIRONMENT, SUSE].map(PathBuf::from);
    let paths = shared.into_iter().chain(scripts).filter(|path| path != Path::new(PROFILE));
    paths.map(|path| read(files, &path)).collect()
}

fn read(files: &mut Files, path: &Path) -> ProxyVariables {
    let mut text = files.text(path).unwrap_or_default().replace("\r\n", "\n");
    if path == Path::new(PAM_ENVIRONMENT) {
        text = text.lines().map(as_shell).collect();
    }
    let mut shell = Shell::marking_unknown(UNKNOWN);
    shell.run(files, &text, path);
    let is_enabled = shell.variables.get("PROXY_ENABLED").is_some_and(|it| it.value == "yes");
    if path == Path::new(SUSE) && !is_enabled {
        shell.variables.clear();
    }
    // Part of a URL would name the wrong proxy or user, and part of an entry would bypass too much.
    for (_, list) in shell.variables.iter_mut().filter(|(name, _)| LISTS.contains(&name.as_str())) {
        let known: Vec<_> = list.value.split(',').filter(|it| !it.contains(UNKNOWN)).collect();
        list.value = known.join(",");
    }
    shell.variables.retain(|_, variable| !variable.value.contains(UNKNOWN));
    ProxyVariables::new(path.display(), shell.variables)
}

/// To PAM a value is the rest of its line, where a shell would stop at a space, `;` or `&`.
fn as_shell(line: &str) -> String {
    let bare = line.trim().trim_start_matches("export ").split(" #").next().unwrap_or(line);
    match assignment(bare.trim_end()) {
        Some((name, value)) if !value.contains(['"', '\'']) => format!("{name}=\"{value}\"\n"),
        _ => format!("{line}\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::files::tree;

    fn read_as(path: &str, text: &str) -> String {
        let (_root, mut files) = tree(&[(path, text), ("/etc/corp", "https_proxy=http://p")]);
        let found = read(&mut files, Path::new(path));
        assert_eq!(files.take_problems(), []);
        let values = found.proxies().chain(found.lists()).map(|it| it.value.trim_matches(','));
        values.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_profile_gives_what_a_login_would_get() {
        for (script, expected) in [
            ("export https_proxy=http://p; export no_proxy=.a", "http://p .a"),
            ("true && export https_proxy=http://p\r\n", "http://p"),
            ("if true; then https_proxy=http://p; else no_proxy=.a; fi", "http://p .a"),
            ("true && {\n export https_proxy=http://p\n}", "http://p"),
            (". /etc/corp 2>/dev/null", "http://p"),
            ("export https_proxy=http://p\nunset https_proxy", ""),
            ("on() {\n export https_proxy=http://p\n}\nno_proxy=.a", ".a"),
            ("on()\n{\n true && { true; }\n https_proxy=http://p\n}", ""),
            ("function on { https_proxy=http://p; }; no_proxy=.a", ".a"),
            ("on(){ export https_proxy=http://p; }\non", "http://p"),
            ("on () {\n https_proxy=http://p; on\n}\ntrue && on", "http://p"),
            ("no_proxy=.a; no_proxy=\"${no_proxy:+${no_proxy},}.b\"", ".a,.b"),
            ("no_proxy=\"${no_proxy:+$no_proxy,}.b\"", ".b"),
            ("https_proxy=${https_proxy:-http://p}", "http://p"),
        ] {
            assert_eq!(read_as("/etc/profile.d/a.sh", script), expected, "{script}");
        }
    }

    #[test]
    fn what_only_a_running_shell_knows_is_left_out() {
        for (script, expected) in [
            ("https_proxy=http://$USER:x@p", ""),
            ("host=`cat /host`; https_proxy=http://$host:3128", ""),
            ("no_proxy=$no_proxy,$(hostname).corp.example,.a", ".a"),
            (". $HOME/etc/corp", ""),
        ] {
            assert_eq!(read_as("/etc/profile.d/a.sh", script), expected, "{script}");
        }
    }

    #[test]
    fn suses_file_counts_only_while_it_is_enabled() {
        for (switch, expected) in
            [("PROXY_ENABLED=\"yes\"", "http://p .a"), ("PROXY_ENABLED=\"no\"", ""), ("", "")]
        {
            let text = format!("{switch}\nHTTPS_PROXY=\"http://p\"\nNO_PROXY=\".a\"\n");
            assert_eq!(read_as(SUSE, &text), expected, "{switch}");
        }
    }

    #[test]
    fn a_value_in_etc_environment_is_the_rest_of_its_line() {
        let text = "https_proxy=http://a:b&c@p # corp\nexport no_proxy=.a, .b;.c\n";
        assert_eq!(read_as(PAM_ENVIRONMENT, text), "http://a:b&c@p .a, .b;.c");
    }
}
