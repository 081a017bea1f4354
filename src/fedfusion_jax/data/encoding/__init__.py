"""How raw examples become a model's inputs. It is fitted once, and stored with the model."""

from fedfusion_jax.data.encoding.stored import Encoding, Rows

__all__ = ["Encoding", "Rows"]
