//! OpenRC's init scripts, with their `conf.d` files and the files that they source.

use std::path::Path;

use super::definition::Service;
use crate::node::files::Files;
use crate::node::shell::Shell;
use crate::node::variables::{Variable, Variables, assignment};

pub fn services(files: &mut Files, wanted: &dyn Fn(&str) -> bool) -> Vec<Service> {
    let names = files.list("/etc/init.d").into_iter().filter(|name| wanted(name));
    names.filter_map(|name| service(files, name)).collect()
}

fn service(files: &mut Files, name: String) -> Option<Service> {
    let definition = Path::new("/etc/init.d").join(&name);
    // The same directory also holds System V scripts, which are not OpenRC's.
    files.text(&definition)?.lines().next().filter(|line| line.contains("openrc-run"))?;

    let mut shell = Shell::default();
    shell.variables.insert("RC_SVCNAME".into(), Variable::new(&name, &definition));
    shell.source(files, Path::new("/etc/rc.conf"));
    shell.source(files, &Path::new("/etc/conf.d").join(&name));
    shell.source(files, &definition);

    // OpenRC passes both through `eval`, so their quotes count a second time.
    let [program, arguments] = ["command", "command_args"].map(|it| shell.variables.get(it));
    let line = [program, arguments].map(|part| part.map_or("", |it| &it.value)).join(" ");
    let command = shell.words(&line.replace("\\\n", "").replace('\n', " "));
    let command_file = arguments.map_or(&definition, |variable| &variable.file).clone();

    let mut levels = files.list("/etc/runlevels").into_iter();
    let enabled = levels.any(|level| files.list(format!("/etc/runlevels/{level}")).contains(&name));
    let supervised = supervisor_variables(&shell);
    let mut environment = shell.into_exported();
    environment.extend(supervised);
    let (inner, misread) = Default::default();
    Some(Service { name, definition, enabled, command, inner, command_file, environment, misread })
}

/// What supervise-daemon sets by `--env`, on top of all that is exported.
fn supervisor_variables(shell: &Shell) -> Variables {
    let variables = &shell.variables;
    let options = variables.get("supervise_daemon_args");
    let Some(options) = options.filter(|_| variables.contains_key("supervisor")) else {
        return Variables::new();
    };
    let words = shell.words(&options.value);
    let given = words.windows(2).filter(|pair| ["-e", "--env"].contains(&pair[0].as_str()));
    let variable = |(name, value): (&str, &str)| (name.into(), Variable::new(value, &options.file));
    given.filter_map(|pair| assignment(&pair[1])).map(variable).collect()
}
