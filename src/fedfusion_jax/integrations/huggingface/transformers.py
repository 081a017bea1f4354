"""A pretrained transformer, from the files that the `transformers` library writes."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from fedfusion_jax.core import types
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding.images import ImageEncoder
from fedfusion_jax.data.encoding.tokenizer import Tokenizer
from fedfusion_jax.data.study import NEXT_TOKEN
from fedfusion_jax.defaults import HUB
from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.clients import Client
from fedfusion_jax.integrations.huggingface import hub, shards, tokenizer_config
from fedfusion_jax.integrations.huggingface.families import architecture_of
from fedfusion_jax.integrations.huggingface.names import NAMES, Names
from fedfusion_jax.migrations import pretrained_3
from fedfusion_jax.models.stock_transformer import Architecture, StockTransformer

_CONFIG, _TOKENIZER, _IMAGES = "config.json", "tokenizer.json", "preprocessor_config.json"
_NEW = ("pooler", "output_hidden", "output")  # the layers that a checkpoint may lack


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """A checkpoint. `load_pretrained` opens one."""

    source: str  # its folder, or its address with the commit
    folder: Path = dataclasses.field(repr=False)
    config: dict[str, Any] = dataclasses.field(repr=False)
    architecture: Architecture = dataclasses.field(repr=False)
    files: dict[str, Client] = dataclasses.field(repr=False)  # by the names of their tensors
    is_legacy: bool = False  # whether it is read as format 3 read it

    @property
    def names(self) -> Names:
        return NAMES[self.config["model_type"]]

    @functools.cached_property
    def preprocessor(self) -> Tokenizer | ImageEncoder:
        """How it reads text or image files, for `load` and `from_arrays`."""
        own, path = self.architecture, self.folder / _TOKENIZER
        if own.patches:
            return ImageEncoder(own.patches.shape, resample=self.config.get("resample", 2))
        if not path.is_file():
            raise InputError(
                f"{self.source} has no {_TOKENIZER}. Write a folder with the save_pretrained of "
                f"both the model and its AutoTokenizer, and name that."
            )
        end = self.config.get("eos_token_id")
        limits = own.vocabulary, own.longest - own.first_position
        end = end[0] if end and isinstance(end, list) else end
        tokenizer = Tokenizer.read(path, *limits, end)
        if self.is_legacy:
            return dataclasses.replace(tokenizer, segments="joined")
        tokenizer = dataclasses.replace(tokenizer, token_types=own.token_types > 1)
        return tokenizer_config.apply_tokenizer_config(tokenizer, self.folder, self.config)

    def module(self, task: str, outputs: int) -> StockTransformer:
        """The network for a task, which has so many `outputs` unless it is next-token."""
        if task == NEXT_TOKEN and not self.architecture.causal:
            raise InputError(
                f"{self.source} sees the tokens that it would have to predict. For next-token, "
                f"choose a GPT-2 or a Llama."
            )
        return StockTransformer(self.architecture, None if task == NEXT_TOKEN else outputs)

    def shapes(self, module: StockTransformer) -> dict[types.Path, tuple[int, ...]]:
        """Those of the module's parameters."""
        patches = self.architecture.patches
        x = np.zeros((1, *patches.shape), np.float32) if patches else np.ones((1, 1), np.int32)
        params = jax.eval_shape(module.init, jax.random.key(0), x)["params"]
        return {path: like.shape for path, like in traverse_util.flatten_dict(params).items()}

    def read(self, paths: Iterable[types.Path]) -> Iterator[tuple[types.Path, np.ndarray]]:
        """Those of these parameters that the checkpoint has, one at a time."""
        for path in paths:
            if name := next(filter(self.files.__contains__, self.names.in_files(path)), None):
                if not self.files[name].specs[name].dtype.startswith(("float", "bfloat")):
                    raise InputError(f"{self.source} is quantised. Name the original model.")
                ((_, array),) = self.files[name].read([name], masks=True)
                yield path, self.names.ours(path, array)

    def require_suitable(self, dataset: Dataset) -> None:
        """Refuse examples that the model would misread."""
        if patches := self.architecture.patches:
            shape = dataset.x.shape[1:]
            if len(shape) < 2 or shape[2:] not in ((), (1,), patches.shape[2:]):
                raise InputError(
                    f"{self.source} needs images, grey or with {patches.shape[2]} channels, but "
                    f"the examples have shape {shape}. Choose another model."
                )
        elif not isinstance(getattr(dataset.encoder, "text", dataset.encoder), Tokenizer):
            raise InputError(
                f"{self.source} needs text, which its own tokeniser reads. Name a table's column "
                f"with --text-column. In Python, load the data with the model's `preprocessor`."
            )

    def network(self, dataset: Dataset) -> tuple[StockTransformer, types.Variables]:
        """The module for the data, and its first variables. A new output layer is drawn once."""
        self.require_suitable(dataset)
        module = self.module(dataset.task, dataset.classes)
        shapes = self.shapes(module)
        arrays, rng = dict(self.read(shapes)), np.random.RandomState(0)
        for path, shape in shapes.items():
            if path in arrays and arrays[path].shape == shape:
                if path[0] == "output":
                    arrays[path] = arrays[path][..., self._columns(dataset.class_names)]
            elif path[0] in _NEW:
                arrays[path] = np.float32(0.02 * (len(shape) > 1)) * rng.randn(*shape).astype("f")
            else:
                fault = "has another shape" if path in arrays else "is missing"
                raise InputError(
                    f"{self.source} does not fit its {_CONFIG}: {self.names.array(path)} {fault}. "
                    f"Download or save the model again."
                )
        return module, {"params": traverse_util.unflatten_dict(arrays), "batch_stats": {}}

    @property
    def label_names(self) -> dict[int, str]:
        """The checkpoint's `id2label`."""
        labels = self.config.get("id2label") or {}
        return {int(index): str(name) for index, name in labels.items()}

    def match_labels(self, classes: tuple[str, ...]) -> list[int]:
        """Return the index of each class in `id2label`, whatever its case, or -1 if it has none."""
        exact = {name: index for index, name in self.label_names.items()}
        folded = {name.casefold(): index for name, index in exact.items()}
        return [exact.get(name, folded.get(name.casefold(), -1)) for name in classes]

    def _columns(self, classes: tuple[str, ...]) -> list[int]:
        """The checkpoint's output for each class: by name if it knows them all, else in order."""
        columns = self.match_labels(classes)
        return columns if sorted(columns) == [*range(len(classes))] else [*range(len(classes))]


def _untie_distinct_head(base: Pretrained) -> Pretrained:
    """Use a stored `lm_head` that differs from the embedding, as `transformers` does."""
    head, embedding = ("next", "embedding"), ("tokens", "embedding")
    if not (base.architecture.causal and base.architecture.tied) or base.is_legacy:
        return base
    if base.names.array(head) not in base.files:
        return base
    arrays = dict(base.read([head, embedding]))
    tied = np.array_equal(arrays[head], arrays.get(embedding, arrays[head]))
    return dataclasses.replace(base, architecture=dataclasses.replace(base.architecture, tied=tied))


def _list_settings_names() -> tuple[str, ...]:
    """Return the files, other than the weights, that determine a checkpoint's outputs."""
    further = () if pretrained_3.is_active() else tokenizer_config.FILE_NAMES
    return _CONFIG, _TOKENIZER, _IMAGES, *further


def _locate_checkpoint(source: str) -> tuple[str, Path]:
    """Return the canonical source and the local directory, after any download."""
    if source.startswith(HUB):
        if (address := hub.Address.of(source)).file:
            raise InputError(f"{source} names a file or a subfolder. Name the model: {address}.")
        path = hub.download_file(address, _CONFIG)
        architecture_of(shards.read_json(path), source)  # refused before its weights are fetched
        address = address._replace(revision=path.parent.name)
        return str(address), hub.download_folder(address, *_list_settings_names(), *shards.PATTERNS)
    if not ((folder := Path(source).expanduser()) / _CONFIG).is_file():
        raise InputError(
            f"{source} is not a folder with a {_CONFIG}. Name one that save_pretrained wrote, or a "
            f"model on the Hugging Face Hub, as in {HUB}distilbert/distilgpt2."
        )
    return str(folder.resolve()), folder


def find_settings_files(source: str) -> list[Path]:
    """Return the paths of a checkpoint's config and preprocessor files, which need not exist."""
    directory = _locate_checkpoint(source)[1]
    return [directory / name for name in _list_settings_names()]


def load_pretrained(source: str | os.PathLike[str]) -> Pretrained:
    """A BERT, DistilBERT, RoBERTa, GPT-2, Llama or ViT, from `hf://OWNER/NAME` or a folder.

    A commit, a branch or a tag may follow the name, after an @. Only safetensors are read.
    """
    source, folder = _locate_checkpoint(os.fspath(source))
    config = shards.read_json(folder / _CONFIG)
    if config.get("model_type") == "vit":
        config = shards.read_json(folder / _IMAGES) | config
    architecture, files = architecture_of(config, source), shards.open_shards(folder, source)
    base = Pretrained(source, folder, config, architecture, files, pretrained_3.is_active())
    return _untie_distinct_head(base)
