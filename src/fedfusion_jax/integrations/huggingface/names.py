"""Where the `transformers` library keeps each of `StockTransformer`'s arrays, and in what form."""

import re
from typing import NamedTuple

import numpy as np

from fedfusion_jax.core.types import Path

_LEAVES = {"kernel": "weight", "scale": "weight", "embedding": "weight", "filters": "weight"}


class Names(NamedTuple):
    """One family's. A model with a task's head has the `body` before each name but the head's."""

    body: str
    block: str
    layers: dict[str, str]  # in a block
    others: dict[str, str]
    head: dict[str, str]
    inputs_first: bool = False  # whether a block's kernels are (inputs, outputs), as Flax's are
    renamed: tuple[tuple[str, str], ...] = ()  # patterns in a file, and what the model has for them

    def layer(self, path: Path) -> str:
        """The name of the layer that holds the array at `path`, which lacks `params`."""
        if path[0] in self.head:
            return self.head[path[0]]
        if path[0] in self.others:
            return f"{self.body}.{self.others[path[0]]}"
        return f"{self.body}.{self.block}.{path[0].removeprefix('block')}.{self.layers[path[1]]}"

    def array(self, path: Path) -> str:
        if path[0] == "class_token" or (path[0] == "positions" and self.body == "vit"):
            return self.layer(path)
        return f"{self.layer(path)}.{_LEAVES.get(path[-1], path[-1])}"

    def in_files(self, path: Path) -> list[str]:
        """The names that a checkpoint may have for the array: also a bare body's, and old ones."""
        name = self.array(path)
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return [name, old, *(each.removeprefix(f"{self.body}.") for each in (name, old))]

    def in_memory(self, name: str) -> str:
        """The name in a model that has been loaded, which PEFT goes by."""
        for pattern, new in self.renamed:
            name = re.sub(pattern, new, name)
        return name

    def _is_transposed(self, path: Path) -> bool:
        return path[-1] == "kernel" and not (self.inputs_first and path[0] not in self.head)

    def ours(self, path: Path, array: np.ndarray) -> np.ndarray:
        """The library's array in our form."""
        if path[0] in ("tokens", "next"):
            array = np.concatenate([array, array[:1]])
        elif path[0] == "positions" and self.body == "vit":
            array = array[0]
        return np.ascontiguousarray(array.T if self._is_transposed(path) else array, np.float32)

    def theirs(self, path: Path, array: np.ndarray) -> np.ndarray:
        """The reverse."""
        if path[0] in ("tokens", "next"):
            array = np.concatenate([array[-1:], array[1:-1]])
        elif path[0] == "positions" and self.body == "vit":
            array = array[None]
        return np.ascontiguousarray(array.T if self._is_transposed(path) else array)


_EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_ENCODER = {
    "attention": "attention.output.dense",
    "wide": "intermediate.dense",
    "narrow": "output.dense",
}
_PARTS = ("query", "key", "value")
_DECODER_HEAD = {"output": "score", "next": "lm_head"}
_BERT = Names(
    "bert",
    "encoder.layer",
    {part: f"attention.self.{part}" for part in _PARTS}
    | _ENCODER
    | {"attention_norm": "attention.output.LayerNorm", "dense_norm": "output.LayerNorm"},
    _EMBEDDINGS | {"pooler": "pooler.dense"},
    {"output": "classifier"},
)
_ROBERTA = _BERT._replace(
    body="roberta", head={"output_hidden": "classifier.dense", "output": "classifier.out_proj"}
)

NAMES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Names(
        "distilbert",
        "transformer.layer",
        {part: f"attention.{part[0]}_lin" for part in _PARTS}
        | {"attention": "attention.out_lin", "wide": "ffn.lin1", "narrow": "ffn.lin2"}
        | {"attention_norm": "sa_layer_norm", "dense_norm": "output_layer_norm"},
        _EMBEDDINGS,
        {"output_hidden": "pre_classifier", "output": "classifier"},
    ),
    "gpt2": Names(
        "transformer",
        "h",
        {"query_key_value": "attn.c_attn", "attention": "attn.c_proj"}
        | {"wide": "mlp.c_fc", "narrow": "mlp.c_proj"}
        | {"attention_norm": "ln_1", "dense_norm": "ln_2"},
        {"tokens": "wte", "positions": "wpe", "norm": "ln_f"},
        _DECODER_HEAD,
        inputs_first=True,
    ),
    "llama": Names(
        "model",
        "layers",
        {part: f"self_attn.{part[0]}_proj" for part in _PARTS}
        | {"attention": "self_attn.o_proj", "gate": "mlp.gate_proj"}
        | {"wide": "mlp.up_proj", "narrow": "mlp.down_proj"}
        | {"attention_norm": "input_layernorm", "dense_norm": "post_attention_layernorm"},
        {"tokens": "embed_tokens", "norm": "norm"},
        _DECODER_HEAD,
    ),
    "vit": Names(
        "vit",
        "encoder.layer",
        {part: f"attention.attention.{part}" for part in _PARTS}
        | _ENCODER
        | {"attention_norm": "layernorm_before", "dense_norm": "layernorm_after"},
        {"patches": "embeddings.patch_embeddings.projection", "norm": "layernorm"}
        | {"class_token": "embeddings.cls_token", "positions": "embeddings.position_embeddings"},
        {"output": "classifier"},
        renamed=(
            (r"encoder\.layer", "layers"),
            (r"attention\.attention\.(\w)\w+", r"attention.\1_proj"),
            (r"attention\.output\.dense", "attention.o_proj"),
            (r"intermediate\.dense", "mlp.fc1"),
            (r"output\.dense", "mlp.fc2"),
        ),
    ),
}
