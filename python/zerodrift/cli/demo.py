"""`demo`: GRPO alone teaches a tiny mixture of experts to name the largest of four digits."""

import contextlib
import tempfile
from pathlib import Path

from zerodrift import toy
from zerodrift.cli.commands import Request
from zerodrift.config import GRPOConfig
from zerodrift.terminal import notice, say
from zerodrift.trainer import GRPOTrainer
from zerodrift.training.ranks import is_first_rank

_HELD_OUT = 500
_NO_FILES = "without --output_dir the demo keeps no files, so it cannot be resumed after all"


def run(request: Request) -> None:
    with contextlib.ExitStack() as cleanup:
        options = dict(request.options)
        keeps_files = "output_dir" in options
        if not keeps_files:
            options["output_dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
            cleanup.push(_say_if_unfinished)
        args = GRPOConfig(**options)
        # Ranks that wrote the same files at once would read each other's halves.
        folder = args.output_dir
        if not is_first_rank():
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        model = toy.write_model(Path(folder) / "untrained")
        rows = toy.rows()
        held_out, training = rows[:_HELD_OUT], rows[_HELD_OUT:]
        trainer = GRPOTrainer(model, [toy.correct, toy.ends], args, training, held_out)
        if is_first_rank():
            example = rows[0]["prompt"]
            say(f"A random model learns to answer prompts like {example} with the top digit.")
        before = trainer.evaluate()["eval_pass@1"]
        outcome = trainer.train().metrics
        if outcome["stopped"] and not keeps_files:
            notice(_NO_FILES)
        after = trainer.evaluate()["eval_pass@1"]
    if not is_first_rank():
        return
    print(f"held-out accuracy before: {before:.1%}")
    print(f"held-out accuracy after:  {after:.1%}")
    print(f"weights digest:           {outcome['weights_digest']}")


def _say_if_unfinished(error: type[BaseException] | None, *_: object) -> None:
    if error in (KeyboardInterrupt, SystemExit):
        notice(_NO_FILES)
