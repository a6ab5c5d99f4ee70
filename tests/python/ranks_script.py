"""A script in TRL's shape, for every rank: `ranks_script.py MODEL RUN OPTIONS_AS_JSON [MISHAP]`."""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

from runs import SMALL_RUN, variety

from zerodrift import GRPOConfig, GRPOTrainer, toy

model, run, options, mishap = *sys.argv[1:4], "".join(sys.argv[4:])
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
Path(f"{run}-pid-{rank}").write_text(str(os.getpid()))


def signal_rank(target, number):
    os.kill(int(Path(f"{run}-pid-{target}").read_text()), number)


def dawdle():
    """Outlasts rank_timeout. As a C library's call might, it keeps the GIL too."""
    ctypes.PyDLL(None).sleep(2 * int(args.rank_timeout))


class SlowUpload:
    def on_save(self, *_, **__):
        dawdle()


def reward(completion_ids, trainer_state, **_):
    assert rank == 0
    # The third step has sampled, and has not learned yet.
    if trainer_state.global_step == 2:
        if mishap == "raise":
            raise ValueError("the judge is " + "away")
        if mishap == "kill":
            signal_rank(2, signal.SIGKILL)
        if mishap == "terminate":
            signal_rank(1, signal.SIGTERM)
            signal_rank(0, signal.SIGTERM)
        if mishap == "terminate another":
            signal_rank(2, signal.SIGTERM)
            time.sleep(1)
        if mishap == "freeze":
            signal_rank(2, signal.SIGSTOP)
        if mishap == "dawdle":
            dawdle()
    return variety(completion_ids)


args = GRPOConfig(run, **{**SMALL_RUN, **json.loads(options)})
trainer = GRPOTrainer(model, reward, args, toy.rows()[:6], eval_dataset=toy.rows()[6:9])
if mishap == "dawdle":
    trainer.add_callback(SlowUpload())
if mishap == f"rank {rank} leaves":
    sys.exit()
if mishap == f"rank {rank} evaluates first":
    trainer.evaluate()
output = trainer.train()
evaluation = trainer.evaluate()
trainer.save_model(f"{run}-saved")
result = {"step": output.global_step, "digest": output.metrics["weights_digest"], **evaluation}
Path(f"{run}-result-{rank}").write_text(json.dumps(result))
