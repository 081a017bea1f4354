"""The text encoder that the LoRA cases fine-tune. It imports no framework."""

NAME = "minilm-lora"
RANK, LENGTH = 8, 32
CONFIG = {
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
"""That of all-MiniLM-L6-v2. The weights are random, since their values do not change the work."""


def flops_per_example() -> int:
    """Of the frozen kernels: one product forward and one backward, at every token."""
    width, hidden = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    return 2 * 2 * LENGTH * CONFIG["num_hidden_layers"] * (4 * width**2 + 2 * width * hidden)
