"""The `fedfusion` command."""

from fedfusion_jax.cli.parser import main

__all__ = ["main"]
