"""What an algorithm's server learns about the clients besides their model updates."""

from fedfusion_jax.core.types import Anatomy
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.local import Hooks
from fedfusion_jax.round.stages import join_disclosures


def describe_disclosures(name: str, algorithm: Algorithm, anatomy: Anatomy) -> list[str]:
    """Return the notes for a run of `algorithm`, which they call `name`."""
    notes = [f"Under {name}, the server {_describe_training(algorithm, anatomy)}."]
    return [*notes, algorithm.calibration.discloses] if algorithm.calibration else notes


def _describe_training(algorithm: Algorithm, anatomy: Anatomy) -> str:
    if algorithm.pools_clients:
        return "holds every client's examples"
    if algorithm.aggregator.private:
        return "learns only noised sums of what the clients send"
    items = ["each client's numbers of examples and steps, and its mean training loss"]
    if algorithm.reads_labels:
        items.append("each client's label counts")
    if anatomy.norm_inputs and algorithm.client.hooks.tallies is not Hooks().tallies:
        items.append("the means and variances of each client's inputs to the normalisation layers")
    items.append(join_disclosures(algorithm.sampler, algorithm.client, algorithm.server))
    return f"learns, besides the model updates: {'; '.join(filter(None, items))}"
