"""The example with an environment, run under both libraries on a model that guesses at random."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from scripted_families import FAMILIES, write_model

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def guesser(tmp_path, monkeypatch):
    call = '<tool_call>{"name": "NAME", "arguments": {"number": VALUE}}</tool_call>'
    monkeypatch.setitem(FAMILIES, "qwen2.5", FAMILIES["qwen2.5"]._replace(call=call))
    return write_model(tmp_path / "model", "qwen2.5", [[("guess", n)] for n in range(10)])


@pytest.mark.parametrize("library", ["trl", "zerodrift"])
def test_guess_the_number_runs_with_only_its_import_changed(
    library, guesser, tmp_path, monkeypatch
):
    script, run = tmp_path / "script.py", tmp_path / "run"
    source = (EXAMPLES / "guess_the_number.py").read_text()
    assert source.count("from zerodrift import") == 1
    script.write_text(source.replace("from zerodrift import", f"from {library} import"))
    flags = [f"--model={guesser}", f"--output_dir={run}", "--max_steps=2"]
    monkeypatch.setattr(sys, "argv", [str(script), *flags])

    trainer = runpy.run_path(str(script))["main"]()

    assert type(trainer).__module__.startswith(library) and trainer.state.global_step == 2
    for line in trainer.state.log_history[:2]:
        assert line["tools/call_frequency"] > 1 and 0 < line["tools/failure_frequency"] < 1
        assert line["rewards/Game/std"] > 0
    adapter = load_file(run / "adapter" / "adapter_model.safetensors")
    assert all(np.any(values) for name, values in adapter.items() if "lora_B" in name)
