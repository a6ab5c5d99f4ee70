# Marin's GRPO recipe for Snowball. Add the model and the data:
#
#   zerodrift train --config examples/marin_recipe.yaml --model M --dataset F --output_dir run
#
# The sizes are those of a cluster. Flags override this file, so scale down with, for example,
# --prompts_per_step 4 --max_completion_length 256; `zerodrift plan` says what fits.
#
# Two parts of the recipe need no option: Snowball's router bias gets neither gradient nor decay,
# and log-ratios are clamped to [-20, 20].

# An update has 256 x 16 completions, each of up to 8,192 tokens with its prompt.
prompts_per_step: 256
num_generations: 16
max_prompt_length: 1664
max_completion_length: 6528

# Neighbouring groups share one partial gradient, so that ranks send far fewer. Choose about a
# step's tokens divided by the learners, or a little more, so that each learner gets one pack.
pack_tokens: 32768

# Marin's maths verifier gives +1 or -1. A group's mean is subtracted from its rewards, so 2 or 0
# gives the same advantages. For answers that are not numbers, use accuracy_reward.
reward_funcs: [numeric]
reward_weights: [2]

# The advantage is (reward - group mean) / (group's sample deviation + 1e-6).
scale_rewards: group
advantage_epsilon: 1e-6

# The mean over completions of each one's mean over tokens, with no KL term and no balance loss.
loss_type: grpo
epsilon: 0.2
beta: 0
router_aux_loss_coef: 0

learning_rate: 1e-5
lr_scheduler_type: constant
adam_beta1: 0.9
adam_beta2: 0.999
adam_epsilon: 1e-8
max_grad_norm: 0.5
weight_decay: 0.01
weight_decay_all: true # Norm gains decay too.

# Master weights and the router bias stay in FP32.
dtype: bfloat16
