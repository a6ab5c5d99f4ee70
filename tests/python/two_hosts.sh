#!/bin/sh
# Makes two hosts, 10.0.0.1 and 10.0.0.2, out of network namespaces, and runs an mpirun command on
# the first. Then prints the bytes that crossed to the second. It must start in namespaces of its
# own, so that nothing here touches the machine's network or outlives it.
set -eu

# mpirun calls this in place of ssh.
if [ "$1" = 10.0.0.2 ]; then
  shift
  exec ip netns exec second unshare --uts sh -c "hostname second; $*"
fi

mount -t tmpfs none /run
ip netns add second
ip link add near type veth peer name far netns second
ip address add 10.0.0.1/24 dev near
ip -n second address add 10.0.0.2/24 dev far
for link in lo near; do ip link set "$link" up; done
for link in lo far; do ip -n second link set "$link" up; done

"$@"
awk '$1 == "near:" { print $10 }' /proc/net/dev
