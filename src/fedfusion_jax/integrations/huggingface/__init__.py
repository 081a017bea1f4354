"""Models as Hugging Face stores them: the Hub, checkpoints and PEFT's adapters."""
