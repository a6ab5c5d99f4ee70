"""`demo`: GRPO alone teaches a tiny mixture of experts to name the largest of four digits."""

import contextlib
import tempfile
from pathlib import Path

from zerodrift import toy
from zerodrift.cli.commands import Request
from zerodrift.config import GRPOConfig
from zerodrift.terminal import notice, say
from zerodrift.trainer import GRPOTrainer

_HELD_OUT = 500


def run(request: Request) -> None:
    with contextlib.ExitStack() as cleanup:
        options = dict(request.options)
        if "output_dir" not in options:
            options["output_dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
            cleanup.push(_say_if_unfinished)
        args = GRPOConfig(**options)
        model = toy.write_model(Path(args.output_dir) / "untrained")
        rows = toy.rows()
        held_out, training = rows[:_HELD_OUT], rows[_HELD_OUT:]
        trainer = GRPOTrainer(model, [toy.correct, toy.ends], args, training, held_out)
        say(f"A random model learns to answer prompts like {rows[0]['prompt']} with the top digit.")
        before = trainer.evaluate()["eval_pass@1"]
        digest = trainer.train().metrics["weights_digest"]
        after = trainer.evaluate()["eval_pass@1"]
    print(f"held-out accuracy before: {before:.1%}")
    print(f"held-out accuracy after:  {after:.1%}")
    print(f"weights digest:           {digest}")


def _say_if_unfinished(error: type[BaseException] | None, *_: object) -> None:
    if error in (KeyboardInterrupt, SystemExit):
        notice("without --output_dir the demo keeps no files, so it cannot be resumed after all")
