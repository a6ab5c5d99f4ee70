"""Trains a model, with LoRA, to find a secret number from hints of "higher" and "lower".

    python examples/guess_the_number.py --output_dir guess-the-number

The script also runs under TRL, with `trl` for `zerodrift` in the import. TRL refuses the default
model's chat template, so give it another --model.
"""

import argparse
from typing import Any

from datasets import Dataset

from zerodrift import GRPOConfig, GRPOTrainer, ModelConfig, get_peft_config

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LARGEST = 8
GUESSES = 4
RULES = (
    f"I am thinking of a number from 1 to {LARGEST}. Call the tool guess to try a number, and keep "
    "calling it until it answers correct."
)


class Game:
    """The trainer makes one for each episode of a batch. Its other public methods are the tools."""

    def reset(self, secret: int, **_: Any) -> str:
        """Gets the row's columns. What it returns is added to the prompt."""
        self.secret = secret
        self.guesses: list[int] = []
        return f" You have {GUESSES} guesses."

    def guess(self, number: int) -> str:
        """Tries a number, and says whether the secret number is higher or lower.

        Args:
            number: The number to try.
        """
        # The model gets an exception's text as the result.
        if not isinstance(number, int) or not 1 <= number <= LARGEST:
            raise ValueError(f"The number must be from 1 to {LARGEST}.")
        if self.secret in self.guesses or len(self.guesses) == GUESSES:
            raise ValueError("The game is over.")
        self.guesses.append(number)
        if number == self.secret:
            return "Correct."
        return f"Wrong. Guess a {'higher' if number < self.secret else 'lower'} number."

    def get_reward(self) -> float:
        """A win in fewer guesses is worth more. A loss earns a little for each number tried."""
        if self.secret in self.guesses:
            return 1 - (len(self.guesses) - 1) / (2 * GUESSES)
        return len(set(self.guesses)) / (4 * GUESSES)


def main() -> GRPOTrainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--output_dir", default="guess-the-number")
    parser.add_argument("--max_steps", type=int, default=20)
    arguments = parser.parse_args()

    prompt = [{"role": "user", "content": RULES}]
    rows = [{"prompt": prompt, "secret": secret} for secret in range(1, LARGEST + 1)]
    lora = ModelConfig(use_peft=True, lora_target_modules=["q_proj", "v_proj"], lora_dropout=0.0)
    trainer = GRPOTrainer(
        model=arguments.model,
        args=GRPOConfig(
            arguments.output_dir,
            max_steps=arguments.max_steps,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=256,
            max_tool_calling_iterations=GUESSES,
            learning_rate=1e-4,
            logging_steps=1,
            use_cpu=True,
            bf16=True,
        ),
        train_dataset=Dataset.from_list(rows),
        environment_factory=Game,
        peft_config=get_peft_config(lora),
    )
    trainer.train()
    trainer.save_model(f"{arguments.output_dir}/adapter")
    return trainer


if __name__ == "__main__":
    main()
