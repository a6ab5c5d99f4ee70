"""`max_memory` bounds a real process. tests/cpp/plan holds the plan to the engine's own count."""

import json
import sys

from mpi_jobs import run
from runs import VARIETY, as_flags

from zerodrift import toy

MIB = 2**20
# The kernel's high-water mark, which unlike `ru_maxrss` owes nothing to the parent process.
MEASURED = """
import re, sys
from zerodrift.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
NARROW = {"hidden_size": 4, "num_hidden_layers": 1, "head_dim": 4, "moe_intermediate_size": 4}
NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 2}


def digest_and_peak(**flags):
    flags |= {"max_steps": 1, "reward_funcs": VARIETY, "ignore_eos": True, "learning_rate": 1e-2}
    done = run([sys.executable, "-c", MEASURED, "train", *as_flags(flags)])
    assert done.status == 0, done.err
    result, kibibytes = done.out.splitlines()
    return json.loads(result)["weights_digest"], int(kibibytes) << 10


def test_five_gigabytes_of_logits_fit_and_the_limit_changes_no_bit(dataset_file, tmp_path):
    model = toy.write_model(tmp_path / "model", vocab_size=151_936, **NARROW)
    flags = {"model": model, "dataset": dataset_file, "valid_vocab_size": 151_936}
    flags |= {"num_generations": 8, "max_completion_length": 1024}
    unlimited, _ = digest_and_peak(output_dir=tmp_path / "unlimited", **flags)
    for limit in (1024 * MIB, 320 * MIB):
        digest, peak = digest_and_peak(output_dir=tmp_path / str(limit), max_memory=limit, **flags)
        assert (digest, peak < limit) == (unlimited, True), peak


def test_saving_many_batches_that_were_sampled_ahead_stays_in_the_limit(dataset_file, tmp_path):
    model = toy.write_model(tmp_path / "model", **NARROW)
    flags = {"model": model, "dataset": dataset_file, "output_dir": tmp_path / "run"}
    flags |= {"num_generations": 2048, "max_completion_length": 32, "rollout_ahead": 48}
    assert digest_and_peak(max_memory="432MiB", **flags)[1] < 432 * MIB
