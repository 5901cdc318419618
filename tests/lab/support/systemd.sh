#!/bin/sh
# Pid 1 of fresh namespaces: builds a machine in which nothing outside can be changed, and boots it.
set -eu
binary=$1 units=$2 var=$3

[ $$ = 1 ]
# /proc is still the outer one, so this is the id by which the test knows this process.
read -r pid _ </proc/self/stat

for point in $(findmnt --raw --noheadings --output TARGET); do
    mount -n -o remount,bind,ro "$point" 2>/dev/null || [ "$point" != / ]
done
mount -n -t proc proc /proc
mount -n --bind -o ro /proc/sys /proc/sys
mount -n -t cgroup2 cgroup2 /sys/fs/cgroup

names=$(cat /etc/hosts) resolver=$(cat /etc/resolv.conf) switch=$(cat /etc/nsswitch.conf)
mount -n -t tmpfs -o mode=755 tmpfs /run
for dir in /etc /usr; do
    mkdir -p /run/lab/upper$dir /run/lab/work$dir
    mount -n -t overlay -o lowerdir=$dir,upperdir=/run/lab/upper$dir,workdir=/run/lab/work$dir overlay $dir
done
# From here on, /etc and /usr are copies.
rm -rf /etc/resolv.conf /etc/firsthop /etc/credstore /etc/systemd /etc/fstab
hostname >/etc/hostname
echo "$names" >/etc/hosts
echo "$resolver" >/etc/resolv.conf
echo "$switch" >/etc/nsswitch.conf

install "$binary" /usr/bin/firsthop
mkdir -p /etc/systemd/system
cp "$units"/* /lib/systemd/system/systemd-journald.service /lib/systemd/system/systemd-journald.socket \
    /etc/systemd/system
# Left for a package to fill.
mkdir -p /usr/lib/systemd/system
mount -n -t tmpfs -o mode=755 tmpfs /usr/lib/systemd/system
for target in sysinit basic sockets multi-user shutdown; do
    printf '[Unit]\nDefaultDependencies=no\n' >/etc/systemd/system/$target.target
done
printf '[Unit]\nWants=systemd-journald.service\n' >/etc/systemd/system/lab.target

mkdir /run/lab/dev
mount -n -t tmpfs -o mode=755 tmpfs /run/lab/dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /run/lab/dev
mkdir /run/lab/dev/pts /run/lab/dev/shm
mount -n -t devpts -o newinstance,ptmxmode=666 devpts /run/lab/dev/pts
ln -s pts/ptmx /run/lab/dev/ptmx
mount -n --move /run/lab/dev /dev
# It is on disk, because containerd's overlays need that.
mount -n --bind "$var" /var
mount -n -o remount,bind,rw /var
mount -n -t tmpfs tmpfs /tmp
mkdir -m 1777 /var/tmp
mkdir /var/lib /var/log
ln -s /run /var/run
# Credentials are mounted in one namespace and used in another. The mounts were private until now,
# so they are shared with nothing outside.
mount -n --make-rshared /

echo "$pid"
cd /
exec setpriv --bounding-set -sys_boot,-sys_module,-sys_rawio,-sys_time,-syslog,-audit_read,-audit_control \
    env -i container=lab SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/lib/systemd/system \
    SYSTEMD_GENERATOR_PATH= SYSTEMD_ENVIRONMENT_GENERATOR_PATH= \
    /lib/systemd/systemd --unit=lab.target --log-target=journal
