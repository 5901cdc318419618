//! What this machine's files say. Discovery, doctor and setup all read the node through this layer.

pub mod distribution;
pub mod facts;
pub mod files;
mod flags;
pub mod go_proxy;
pub mod kubeadm;
pub mod kubeconfig;
mod kubelet;
pub mod rancher;
pub mod reading;
pub mod service;
pub mod static_pod;
