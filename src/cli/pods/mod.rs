//! What a pod needs in order to use firsthop, for `env --for pod` and `generate pod-policy`.

mod manifests;
mod settings;

pub use manifests::PodPolicy;
pub use settings::PodSettings;
