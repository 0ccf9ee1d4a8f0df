#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: it mounts the host's files read-only, and runs the job's script on them.
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
share() { mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000$3" "$1" "$2"; }
share host /host ,ro,cache=loose
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run
mkdir /host/dev/shm /host/run/job /host/run/shared /host/run/tmp
mount -t tmpfs shm /host/dev/shm
ln -s /proc/self/fd /host/dev/fd
share job /host/run/job
share shared /host/run/shared
exec switch_root /host /bin/sh /run/job/run
