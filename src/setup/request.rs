//! What the user asks of setup, beyond the settings that every command takes.

use super::record::Redirection;
use super::trial::Trial;

pub struct SetupRequest {
    pub dry_run: bool,
    /// Whether to restart the running services whose variables have changed.
    pub restart: bool,
    pub pods: bool,
    pub shells: bool,
    pub redirection: Redirection,
    pub password_file: Option<String>,
    /// The request that has to get through before any service is touched.
    pub trial: Option<Trial>,
}

pub struct UndoRequest {
    pub dry_run: bool,
    /// Whether to restart the running services that were started behind firsthop.
    pub restart: bool,
    /// Whether to rename the edited files of variables, which would go on naming firsthop's port.
    pub move_edited: bool,
}
