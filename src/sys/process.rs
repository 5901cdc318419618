//! This process: how it was linked, its limits, what it inherits, and how it starts another.

use std::ffi::{c_char, c_int};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd as _, FromRawFd as _, OwnedFd};
use std::os::unix::process::CommandExt as _;
use std::process::Command;
use std::sync::Once;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Shows the reader of standard output its end, while this process goes on.
pub fn close_stdout() -> io::Result<()> {
    // It may be a socket that is standard input too, which closing would leave open.
    _ = rustix::net::shutdown(io::stdout(), rustix::net::Shutdown::Write);
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

/// Whether the C library is linked in. No `cfg` can tell: `packaging/static` only links anew.
pub fn is_static() -> bool {
    // SAFETY: it only reads what the kernel passed, here the address of the dynamic loader.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}

/// Keeps a static binary to the name services that are built into it. The host's modules would
/// bring the host's C library with them, and two in one process can crash.
pub fn confine_lookups() {
    #[cfg(target_env = "gnu")]
    if is_static() {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: <nss.h> declares it so, and both strings last for ever.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}

/// Runs `start_up`, which handles no signal, as a container's first process has to.
///
/// The kernel drops a signal that such a process has no handler for, and hands it every orphan.
/// From here on orphans leave no zombie, and no child can be waited for.
pub fn start_as_init<T>(start_up: impl FnOnce() -> T) -> T {
    extern "C" fn exit(signal: c_int) {
        // SAFETY: it is async-signal-safe.
        unsafe { libc::_exit(128 + signal) }
    }
    if !rustix::process::getpid().is_init() {
        return start_up();
    }
    let set = |signals: &[c_int], action: libc::sighandler_t| {
        // SAFETY: the action is `exit` or one of the kernel's, and it replaces nobody's handler.
        signals.iter().for_each(|&signal| _ = unsafe { libc::signal(signal, action) });
    };
    set(&[libc::SIGCHLD], libc::SIG_IGN);
    set(&[libc::SIGTERM, libc::SIGINT, libc::SIGQUIT], exit as *const () as libc::sighandler_t);
    let started = start_up();
    // tokio's handlers would call ours.
    set(&[libc::SIGTERM, libc::SIGINT], libc::SIG_DFL);
    started
}

/// Raises the limit on open descriptors as far as it goes, and says how far that is.
pub fn raise_descriptor_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let limit = getrlimit(Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// The sockets that the service manager passed in. Only the first call gets them.
pub fn activated_sockets() -> io::Result<Vec<OwnedFd>> {
    static TAKE: Once = Once::new();
    let mut sockets = Ok(Vec::new());
    TAKE.call_once(|| {
        // SAFETY: `listen_fds` has checked that they are open and meant for this process, and
        // nothing else takes them.
        let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
        sockets = sd_notify::listen_fds().map(|fds| fds.map(own).collect());
    });
    sockets
}

/// Makes `command` start as an orphan, which the service manager adopts and so can watch.
///
/// The direct child exits at once. The orphan writes its id to its standard input, a socket.
pub fn orphan(command: &mut Command) {
    let fork = || {
        // SAFETY: between fork and exec only async-signal-safe calls are made.
        unsafe {
            match libc::fork() {
                -1 => Err(io::Error::last_os_error()),
                0 => {
                    let id = libc::getpid().to_ne_bytes();
                    libc::write(libc::STDIN_FILENO, id.as_ptr().cast(), id.len());
                    Ok(())
                }
                _ => libc::_exit(0),
            }
        }
    };
    // SAFETY: as above.
    unsafe { command.pre_exec(fork) };
}

pub fn descriptor_limit() -> Rlimit {
    getrlimit(Resource::Nofile)
}

/// Gives `command` this limit in place of our raised one, under which `select` would break.
pub fn limit_descriptors(command: &mut Command, limit: Rlimit) {
    // SAFETY: a bare system call is async-signal-safe.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
}

/// Whether this process is in the job that its terminal's keys signal.
pub fn is_in_foreground() -> bool {
    // SAFETY: neither call touches memory.
    let is_ours =
        |terminal: File| unsafe { libc::tcgetpgrp(terminal.as_raw_fd()) == libc::getpgrp() };
    File::open("/dev/tty").is_ok_and(is_ours)
}
