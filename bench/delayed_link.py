"""Runs an mpirun command on two hosts, 10.0.0.1 and 10.0.0.2, made of network namespaces.

    unshare --map-root-user --net --pid --kill-child --mount-proc delayed_link.py MS GBIT COMMAND...

The link delays each packet by MS milliseconds, and carries GBIT gigabits a second each way. It is a
pair of TUN devices with a queue between them, since many kernels lack netem. It must start in
namespaces of its own, so that nothing here touches the machine's network or outlives it.
"""

import fcntl
import os
import queue
import struct
import subprocess
import sys
import threading
import time

HOSTS = ("10.0.0.1", "10.0.0.2")
MTU = 65_000
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return device


def carry(source: int, target: int, delay: float, bytes_per_second: float) -> None:
    """Starts the threads of one direction. No packet is dropped: TCP's window bounds the queue."""
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def take() -> None:
        free = 0.0  # when the link will have sent all that it has taken
        while packet := os.read(source, MTU):
            free = max(free, time.monotonic()) + len(packet) / bytes_per_second
            on_the_way.put((free + delay, packet))

    def give() -> None:
        while True:
            due, packet = on_the_way.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            os.write(target, packet)

    for work in (take, give):
        threading.Thread(target=work, daemon=True).start()


def main() -> int:
    if sys.argv[1] == HOSTS[1]:  # mpirun calls this in place of ssh.
        second = ["ip", "netns", "exec", "second", "unshare", "--uts", "sh", "-c"]
        return subprocess.call([*second, f"hostname second; {' '.join(sys.argv[2:])}"])

    near, far = open_tun("near"), open_tun("far")
    commands = ["mount -t tmpfs none /run", "ip netns add second", "ip link set far netns second"]
    for ip, link, host in (("ip", "near", HOSTS[0]), ("ip -n second", "far", HOSTS[1])):
        commands += [
            f"{ip} address add {host}/24 dev {link}",
            f"{ip} link set {link} mtu {MTU} txqueuelen 10000 up",
            f"{ip} link set lo up",
        ]
    for command in commands:
        subprocess.run(command.split(), check=True)
    for source, target in ((near, far), (far, near)):
        carry(source, target, float(sys.argv[1]) / 1e3, float(sys.argv[2]) * 1e9 / 8)
    return subprocess.call(sys.argv[3:])


if __name__ == "__main__":
    sys.exit(main())
