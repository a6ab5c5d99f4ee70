# Written by tools/generate_options.py. Do not edit.

import os
from typing import Any

class GRPOConfig:
    seed: int
    max_steps: int
    num_train_epochs: float
    shuffle_dataset: bool
    prompts_per_step: int
    max_prompt_length: int | None
    num_generations: int
    max_completion_length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float | None
    ignore_eos: bool
    eos_token_ids: list[int]
    valid_vocab_size: int | None
    loss_type: str
    epsilon: float
    epsilon_high: float | None
    importance_sampling_level: str
    beta: float
    use_bias_correction_kl: bool
    entropy_coef: float
    router_aux_loss_coef: float
    mask_truncated_completions: bool
    scale_rewards: str
    advantage_epsilon: float
    reward_weights: list[float]
    learning_rate: float
    lr_scheduler_type: str
    warmup_steps: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    weight_decay_all: bool
    max_grad_norm: float
    dtype: str
    lora_r: int | None
    lora_alpha: float | None
    lora_target_modules: list[str]
    lora_dropout: float
    base_model: str | None
    rollout_slices: int
    rollout_interval: int | None
    rollout_ahead: int
    rollout_max_policy_lag: int | None
    device: str
    threads: int | None
    max_memory: int | str | None
    micro_batch_tokens: int | None
    max_running_sequences: int | None
    gradient_checkpointing: bool | None
    sampler_ranks: int
    expert_parallel: int
    sampler_expert_parallel: int | None
    output_dir: str
    overwrite_output_dir: bool
    save_steps: float
    save_total_limit: int | None
    save_dtype: str
    stop_after_steps: int | None
    prompt_column: str | None
    answer_column: str | None
    system_prompt: str | None
    chat_template_kwargs: dict[str, Any] | None
    dataset_config: str | None
    dataset_split: str | None
    model_init_kwargs: dict[str, Any] | None
    resume_from_checkpoint: bool | str | None
    save_strategy: str
    reward_timeout: float | None
    logging_strategy: str
    logging_steps: float
    logging_first_step: bool
    log_completions: bool
    num_completions_to_print: int | None
    disable_tqdm: bool | None
    report_to: list[str]
    run_name: str | None
    logging_dir: str | None
    eval_strategy: str | None
    eval_steps: float | None
    eval_on_start: bool
    eval_split: str | None
    eval_config: str | None
    num_generations_eval: int | None
    push_to_hub: bool
    hub_model_id: str | None
    hub_private_repo: bool | None
    hub_token: str | None
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    steps_per_generation: int | None
    generation_batch_size: int | None
    num_iterations: int
    bf16: bool | None
    use_cpu: bool
    warmup_ratio: float | None
    activation_checkpointing: bool | None
    data_seed: int | None
    evaluation_strategy: str | None
    model_revision: str | None
    torch_dtype: str | None
    use_peft: bool | None
    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = ...,
        *,
        seed: int = ...,
        max_steps: int = ...,
        num_train_epochs: float = ...,
        shuffle_dataset: bool = ...,
        prompts_per_step: int = ...,
        max_prompt_length: int | None = ...,
        num_generations: int = ...,
        max_completion_length: int = ...,
        temperature: float = ...,
        top_k: int | None = ...,
        top_p: float = ...,
        min_p: float | None = ...,
        ignore_eos: bool = ...,
        eos_token_ids: list[int] | int = ...,
        valid_vocab_size: int | None = ...,
        loss_type: str = ...,
        epsilon: float = ...,
        epsilon_high: float | None = ...,
        importance_sampling_level: str = ...,
        beta: float = ...,
        use_bias_correction_kl: bool = ...,
        entropy_coef: float = ...,
        router_aux_loss_coef: float | None = ...,
        mask_truncated_completions: bool = ...,
        scale_rewards: str | bool = ...,
        advantage_epsilon: float = ...,
        reward_weights: list[float] | float | None = ...,
        learning_rate: float = ...,
        lr_scheduler_type: str = ...,
        warmup_steps: float = ...,
        adam_beta1: float = ...,
        adam_beta2: float = ...,
        adam_epsilon: float = ...,
        weight_decay: float = ...,
        weight_decay_all: bool = ...,
        max_grad_norm: float = ...,
        dtype: str = ...,
        lora_r: int | None = ...,
        lora_alpha: float | None = ...,
        lora_target_modules: list[str] | str | None = ...,
        lora_dropout: float = ...,
        base_model: str | None = ...,
        rollout_slices: int = ...,
        rollout_interval: int | None = ...,
        rollout_ahead: int = ...,
        rollout_max_policy_lag: int | None = ...,
        device: str = ...,
        threads: int | None = ...,
        max_memory: int | str | None = ...,
        micro_batch_tokens: int | None = ...,
        max_running_sequences: int | None = ...,
        gradient_checkpointing: bool | None = ...,
        sampler_ranks: int = ...,
        expert_parallel: int = ...,
        sampler_expert_parallel: int | None = ...,
        overwrite_output_dir: bool = ...,
        save_steps: float = ...,
        save_total_limit: int | None = ...,
        save_dtype: str = ...,
        stop_after_steps: int | None = ...,
        prompt_column: str | None = ...,
        answer_column: str | None = ...,
        system_prompt: str | None = ...,
        chat_template_kwargs: dict[str, Any] | None = ...,
        dataset_config: str | None = ...,
        dataset_split: str | None = ...,
        model_init_kwargs: dict[str, Any] | None = ...,
        resume_from_checkpoint: bool | str | None = ...,
        save_strategy: str = ...,
        reward_timeout: float | None = ...,
        logging_strategy: str = ...,
        logging_steps: float = ...,
        logging_first_step: bool = ...,
        log_completions: bool = ...,
        num_completions_to_print: int | None = ...,
        disable_tqdm: bool | None = ...,
        report_to: list[str] | str | None = ...,
        run_name: str | None = ...,
        logging_dir: str | None = ...,
        eval_strategy: str | None = ...,
        eval_steps: float | None = ...,
        eval_on_start: bool = ...,
        eval_split: str | None = ...,
        eval_config: str | None = ...,
        num_generations_eval: int | None = ...,
        push_to_hub: bool = ...,
        hub_model_id: str | None = ...,
        hub_private_repo: bool | None = ...,
        hub_token: str | None = ...,
        per_device_train_batch_size: int = ...,
        gradient_accumulation_steps: int = ...,
        steps_per_generation: int | None = ...,
        generation_batch_size: int | None = ...,
        num_iterations: int = ...,
        bf16: bool | None = ...,
        use_cpu: bool = ...,
        warmup_ratio: float | None = ...,
        activation_checkpointing: bool | None = ...,
        data_seed: int | None = ...,
        evaluation_strategy: str | None = ...,
        model_revision: str | None = ...,
        torch_dtype: str | None = ...,
        use_peft: bool | None = ...,
        **other_trl_options: Any,
    ) -> None: ...
    def to_dict(self) -> dict[str, Any]: ...
