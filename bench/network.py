"""Times a step of moe-s on two hosts with a slow link between them, beside another checkout's.

    .venv/bin/python bench/network.py --baseline OTHER_CHECKOUT

Each host has one rank with one thread. Ours gives each rank one pack, and the baseline has none.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import delayed_link
import harness
import workload

APART = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
LINK = [sys.executable, delayed_link.__file__]
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", ",".join(delayed_link.HOSTS)),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "plm_rsh_agent", " ".join(LINK)),
]
LAYOUTS: dict[str, dict[str, Any]] = {
    "whole": {},
    "learners-split": {"expert_parallel": 2, "sampler_expert_parallel": 1},
    "split": {"expert_parallel": 2},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="after its `make build`")
    parser.add_argument("--delay", type=float, default=1, help="milliseconds, each way")
    parser.add_argument("--gbit", type=float, default=1, help="gigabits a second, each way")
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--experts", nargs="+", choices=LAYOUTS, default=["whole"])
    arguments = parser.parse_args()
    launcher = [*APART, *LINK, arguments.delay, arguments.gbit, *MPIRUN]
    packs = {"pack_tokens": workload.pack_tokens(arguments.groups // 2)}

    print(f"{harness.hardware()}; {arguments.delay:g} ms, {arguments.gbit:g} Gbit/s")
    harness.table(["Experts", "The baseline's step", "Ours", "Speed"])
    for name in arguments.experts:
        options = {"threads": 1, "prompts_per_step": arguments.groups} | LAYOUTS[name]
        _, *script = harness.ours("moe-s", options)
        sides = [
            [*launcher, arguments.baseline.absolute() / ".venv/bin/python", *script],
            [*launcher, *harness.ours("moe-s", options | packs)],
        ]
        old, new = harness.race(arguments.steps, sides)
        harness.row(
            name, f"{old.seconds:.1f} s", f"{new.seconds:.1f} s", f"{new.speedup(old):.2f}x"
        )


if __name__ == "__main__":
    main()
