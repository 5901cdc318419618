//! What this machine's files say. Discovery, doctor and setup all read the node through this layer.

pub mod facts;
pub mod files;
mod flags;
pub mod go_proxy;
pub mod kubeadm;
pub mod kubeconfig;
mod kubelet;
pub mod rancher;
pub mod service;
pub mod static_pod;
