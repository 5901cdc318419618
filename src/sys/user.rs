//! The user whom this process runs as.

pub fn id() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub fn is_root() -> bool {
    id() == 0
}
