#!/bin/sh
# Runs inside a lab machine, and installs containerd and the kubelet as their packages would. The
# machine may change no cgroup and no setting of the kernel, so both are told to do without.
set -eu
address=$1 pods=$2 pause=$3
units=/etc/systemd/system

for program in kubeadm kubectl kubelet kube-proxy; do
    ln -sf "$(command -v $program)" /usr/local/bin/$program
done

# Only the network's settings become writable, and those are the lab host's own.
mount -n --bind /proc/sys/net /proc/sys/net
mount -n -o remount,bind,rw /proc/sys/net
echo 1 >/proc/sys/net/ipv4/ip_forward
# The kubelet insists on these values, so it is shown files that hold them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run/lab)
    echo "${setting#*=}" >"$file"
    mount -n --bind "$file" "/proc/sys/${setting%=*}"
done
ln -s null /dev/kmsg

# This mode of runc goes on where it cannot write to a cgroup.
printf '#!/bin/sh\nexec runc --rootless=true "$@"\n' >/usr/local/bin/runc-without-cgroups
chmod +x /usr/local/bin/runc-without-cgroups

rm -rf /etc/containerd /etc/cni /etc/kubernetes
mkdir -p /etc/containerd /etc/cni/net.d /etc/kubernetes/manifests $units/kubelet.service.d
cat >/etc/containerd/config.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$pause"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "/usr/local/bin/runc-without-cgroups"
END
cat >/etc/cni/net.d/lab.conflist <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0",
  "isDefaultGateway": true, "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "$pods"}}]}
END

nft 'add table lab; add chain lab out { type nat hook postrouting priority srcnat; }'
nft add rule lab out oifname to-corp masquerade

cat >$units/containerd.service <<END
[Service]
Type=notify
ExecStart=/usr/bin/containerd
KillMode=process
END
cat >$units/kubelet.service <<END
[Service]
Restart=always
RestartSec=1
END
cat >$units/kubelet.service.d/10-kubeadm.conf <<END
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --node-ip=$address \\
    --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
    --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml \$KUBELET_KUBEADM_ARGS
END
systemctl daemon-reload
systemctl start containerd
