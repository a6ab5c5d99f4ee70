"""The GRPO settings in TRL's index of papers that TRL itself builds on one process."""

import pytest
import trl
import workload

from zerodrift import GRPOConfig, GRPOTrainer

# fmt: off
DAPO = {"mask_truncated_completions": True, "loss_type": "dapo", "epsilon": 0.2, "beta": 0.0,
        "epsilon_high": 0.28, "per_device_train_batch_size": 512, "num_generations": 16,
        "max_completion_length": 20480}
VLLM = {"use_vllm": True, "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_clip_max": 2.0}
PAPERS = {
    "deepseek-math": {"loss_type": "grpo", "beta": 0.001, "epsilon": 10.0, "num_generations": 16,
                      "max_completion_length": 32768, "steps_per_generation": 16,
                      "per_device_train_batch_size": 4, "gradient_accumulation_steps": 128},
    "gspo": {"importance_sampling_level": "sequence", "loss_type": "grpo", "beta": 0.0,
             "epsilon": 3e-4, "epsilon_high": 4e-4, "gradient_accumulation_steps": 1,
             "steps_per_generation": 4},
    "dapo": DAPO,
    "skywork-or1": {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 5.0,
                    "entropy_coef_delta": 0.005},
    "high-entropy-tokens": DAPO | {"top_entropy_quantile": 0.2},
    "lite-ppo": {"scale_rewards": "batch", "loss_type": "dapo", "beta": 0.0, "top_p": 0.99,
                 "top_k": 100, "temperature": 0.99, "num_generations": 8, "num_iterations": 1,
                 "per_device_train_batch_size": 4, "gradient_accumulation_steps": 32,
                 "steps_per_generation": 8},
    "truncated-weights": VLLM | {"vllm_importance_sampling_mode": "sequence_truncate"},
    "masked-weights": VLLM | {"vllm_importance_sampling_mode": "sequence_mask",
                              "vllm_importance_sampling_clip_min": 0.5},
    "two-rollouts": {"num_generations": 2, "loss_type": "grpo"},
    "sapo": {"loss_type": "sapo", "sapo_temperature_pos": 1.0, "sapo_temperature_neg": 1.05,
             "scale_rewards": "group"},
    "unbiased-kl": {"beta": 0.001, "use_bias_correction_kl": True},
    "off-policy-mask": {"off_policy_mask_threshold": 0.5},
    "gdpo": {"multi_objective_aggregation": "normalize_then_sum"},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 2e-3,
              "epsilon_high": 2.5e-3},
    "vespo": {"loss_type": "vespo", "use_vllm": True, "vespo_k_pos": 2.0, "vespo_lambda_pos": 3.0,
              "vllm_importance_sampling_mode": "token_truncate", "vespo_k_neg": 3.0,
              "vespo_lambda_neg": 2.0},
}
# fmt: on


@pytest.mark.parametrize("paper", PAPERS)
def test_it_builds_and_trains(paper, tmp_path):
    trl.GRPOConfig(str(tmp_path), use_cpu=True, **PAPERS[paper])
    workload.make_model("tiny", tmp_path / "model")
    rows = [{"prompt": f"w{3 + row % 60} w9"} for row in range(64)]
    args = GRPOConfig(tmp_path / "run", max_steps=2, logging_steps=1, **PAPERS[paper])
    trainer = GRPOTrainer(tmp_path / "model", workload.reward, args, rows)
    trainer.train()
    first, second, _ = trainer.state.log_history
    assert min(first["grad_norm"], second["grad_norm"]) > 0
    assert first["weights_digest"] != second["weights_digest"]
