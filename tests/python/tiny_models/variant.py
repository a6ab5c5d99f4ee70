"""What describes a tiny model, and the pieces that their configs share."""

from dataclasses import dataclass

from .tensors import expert_count, text_config

QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 13}
# Where BF16 picks another last expert than FP64 does, that one then has little weight.
MOST_EXPERTS = {"num_experts_per_tok": 4}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
# Prompts and completions that cross a tile of 32 tokens, and transformers' chunk of 64.
LONG = ((67, 70, 33, 1), (2, 35, 3))
# Where a class's name is not its model type in title case.
FAMILIES = {"granitemoe": "GraniteMoe", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}


@dataclass(frozen=True)
class Variant:
    config: dict
    storage: str = "F32"
    fused: bool = False  # all of a layer's experts in one tensor
    shards: int = 1
    # Per group: the prompt's length, then each completion's.
    lengths: tuple = ((7, 1, 6, 13), (2, 11, 4, 9))

    @property
    def text(self):
        return text_config(self.config)

    @property
    def is_wrapper(self):
        return "text_config" in self.config

    @property
    def is_snowball(self):
        return self.config["model_type"] == "grug_moe"

    @property
    def has_balance_loss(self):
        """The families that route under a bias have none."""
        biased = self.is_snowball or "n_routed_experts" in self.text
        return expert_count(self.config) > 0 and not biased


def family_of(model_type):
    name = model_type.removesuffix("_text")
    return FAMILIES.get(name, name.title().replace("_", ""))


def config(model_type, **keys):
    sizes = {
        "vocab_size": 53,
        "hidden_size": 36,
        "intermediate_size": 37,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    architecture = f"{family_of(model_type)}ForCausalLM"
    return {"model_type": model_type, "architectures": [architecture], **sizes, **keys}


def wrapped(model_type, **keys):
    """The config of a multimodal model around this text model. Its vision tower has no tensors."""
    text = config(model_type, **keys)
    del text["architectures"]
    return {
        "model_type": model_type.removesuffix("_text"),
        "architectures": [f"{family_of(model_type)}ForConditionalGeneration"],
        "text_config": text,
        **{key: keys[key] for key in keys.keys() & {"tie_word_embeddings"}},
    }
