"""Two ranks in two network namespaces, joined by a link of a chosen rate. Needs root and iproute2."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

DEVICE = "link0"
ADDRESSES = ("10.99.0.1", "10.99.0.2")


def shell(command):
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def linked_namespaces(rate):
    names = [f"fast-trainer-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            shell(f"ip netns add {name}")
            undo.callback(shell, f"ip netns delete {name}")
        shell(f"ip link add {DEVICE} netns {names[0]} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            shell(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            shell(f"ip -n {name} link set {DEVICE} up")
            shell(f"ip -n {name} link set lo up")
            shell(f"tc -n {name} qdisc replace dev {DEVICE} root tbf rate {rate} burst 256kb latency 50ms")
        yield names


def link_bytes():
    counters = Path(f"/sys/class/net/{DEVICE}/statistics")
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))


def own_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[int(os.environ["RANK"]) :: 2])


def run_as_two_ranks(rate):
    """Runs this script again at each end of the link, with RANK set. Returns the worse exit status."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": DEVICE}
    with linked_namespaces(rate) as names:
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, sys.executable, *sys.argv], env=os.environ | job | {"RANK": str(rank)}
            )
            for rank, name in enumerate(names)
        ]
        return max(abs(rank.wait()) for rank in ranks)
