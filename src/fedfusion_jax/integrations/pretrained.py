"""Read a trained model's arrays from a file, an earlier run or the Hugging Face Hub."""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from fedfusion_jax.core.types import Variables
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.labels import positions
from fedfusion_jax.data.study import NEXT_TOKEN, REGRESSION
from fedfusion_jax.defaults import HUB
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.integrations.checkpoints import open_checkpoint, read_metadata
from fedfusion_jax.integrations.huggingface import hub
from fedfusion_jax.integrations.huggingface.base import with_base
from fedfusion_jax.models import imagenet


def read_variables(
    source: str | Path, dataset: Dataset | None = None, base: str | None = None
) -> Variables:
    """A trained model's variables, for `init` to start from.

    Args:
      source: a safetensors or `.npz` file with names such as `params/output/kernel`, or with
        timm's or torchvision's for a ResNet-18; a run's folder, for its lowest seed's model; or
        `hf://OWNER/NAME[@REVISION]`, for that repository's `model.safetensors`.
      dataset: the data that it is to train on. A run's outputs are then matched to its classes by
        name, and a warning says if it is not encoded as that run's data was.
      base: where the pretrained transformer that the run began from is now, if it has moved.
    """
    path = _file_of(source)
    file = open_checkpoint(path)
    header = read_header(path)
    tensors = with_base(dict(file.read(file.specs, masks=True)), header, base)
    if not header.get("scored", True):
        warn(
            f"{path} is the global model of a run that was scored with its clients' own, and may "
            f"not have trained at all. Start from another algorithm's, such as fedavg's."
        )
    if header and dataset is not None:
        _compare_inputs(header, dataset)
        tensors |= _outputs_by_name(tensors, header, dataset)
    if imagenet.is_pytorch_resnet(tensors):
        tensors = imagenet.from_pytorch(tensors)
    return _nested(tensors, file.label)


def read_header(source: str | Path) -> dict[str, Any]:
    """What a run recorded with the model that `read_variables` reads; empty if no run wrote it."""
    metadata, header = read_metadata(_file_of(source)), {}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        header = dict(json.loads(metadata["fedfusion"]))
    return header


def encoding_in(header: Mapping[str, Any]) -> Encoding | None:
    """The encoding that a model's header holds, if any."""
    return Encoding.from_json(header["encoding"]) if header.get("encoding") else None


def read_encoding(source: str | Path, task: str) -> Encoding | None:
    """The encoding under which data for `task` suits the model that `read_variables` reads."""
    header = read_header(source)
    if task == REGRESSION and "class_names" in header and "encoding" not in header:
        return Encoding(None, task, tuple(header["class_names"]))  # its target was not scaled
    return encoding_in(header)


def fingerprint(variables: Variables) -> str:
    """A digest of the arrays' names and values, wherever they were read from."""
    digest = hashlib.sha256()
    for name, tensor in sorted(traverse_util.flatten_dict(variables, sep="/").items()):
        digest.update(name.encode() + tensor.tobytes())
    return digest.hexdigest()


def _compare_inputs(header: Mapping[str, Any], dataset: Dataset) -> None:
    known, given = encoding_in(header), dataset.encoding
    names = getattr(known.inputs, "names", ()) if known else header.get("input_names")
    if not (names and dataset.input_names):
        return
    fix = "In Python, load the data with encoding=ff.load_model(RUN).encoding."
    if tuple(names) != dataset.input_names:
        older = "Give tables the same columns in the same order, and texts as one tokeniser's ids."
        _compare("input", names, dataset.input_names, fix if known else older)
    elif known and given and dataset.task != NEXT_TOKEN and _scaling(known) != _scaling(given):
        warn(f"This data is scaled otherwise than the first model's was. {fix}")


def _scaling(encoding: Encoding) -> Any:
    numeric = getattr(encoding.inputs, "numeric", None)
    return encoding.inputs if numeric is None else [(each.mean, each.scale) for each in numeric]


def _outputs_by_name(
    tensors: dict[str, np.ndarray], header: Mapping[str, Any], dataset: Dataset
) -> dict[str, np.ndarray]:
    """The output layer with a column for each of the data's classes. A new class's is 0."""
    known = tuple(header.get("class_names", ()))
    if dataset.task == NEXT_TOKEN or known == dataset.class_names:
        return {}
    columns = np.array(positions(dataset.class_names, known))
    wide = [name for name, x in tensors.items() if x.shape[-1:] == (len(known),)]
    layer = [name for name in wide if name.startswith("params/output/")] or wide
    found = len({name.rpartition("/")[0] for name in layer}) == 1
    if found and header.get("encoding") and dataset.task != REGRESSION and (columns >= 0).any():
        return {name: np.where(columns >= 0, tensors[name][..., columns], 0) for name in layer}
    if len(known) == dataset.classes:  # else `init` starts the layer afresh, and says so
        _compare("output", known, dataset.class_names, "Make sure that the output layer trains.")
    return {}


def _compare(kind: str, known: Sequence[str], given: Sequence[str], fix: str) -> None:
    for place, (old, new) in enumerate(itertools.zip_longest(known, given)):
        if old != new:
            old, new = ("absent" if name is None else repr(name) for name in (old, new))
            warn(
                f"The first model's {kind}s do not mean what this data's do: {kind} {place} was "
                f"{old}, and is {new} here. {fix}"
            )
            return


def _nested(tensors: dict[str, np.ndarray], label: str) -> Variables:
    # Hugging Face's Flax models, and many users, join the keys with dots.
    separator = "/" if any("/" in name for name in tensors) else "."
    flat = {tuple(name.split(separator)): tensor for name, tensor in tensors.items()}
    if not any(path[0] == "params" for path in flat):
        if weight := next((name for name in tensors if name.endswith(".weight")), None):
            raise InputError(
                f"{label} has PyTorch's names, such as {weight}, and only a ResNet-18's are "
                f"converted. Name a transformer with --model, or save the arrays in Flax's layout, "
                f"with names such as params/output/kernel."
            )
        flat = {("params", *path): tensor for path, tensor in flat.items()}
    for path in (p for p in flat if any(p[:end] in flat for end in range(len(p)))):
        raise InputError(f"{label}: {'/'.join(path)} lies inside another array. Rename either.")
    return {"batch_stats": {}, **traverse_util.unflatten_dict(flat)}


def _file_of(source: str | Path) -> Path:
    path = _download(str(source)) if str(source).startswith(HUB) else Path(source).expanduser()
    if not path.exists():
        raise InputError(
            f"There is no first model at {source}. Name a safetensors file, a run's folder, or a "
            f"model on the Hugging Face Hub, as in {HUB}timm/resnet18.a1_in1k."
        )
    return _model_in(path) if path.is_dir() else path


def _model_in(folder: Path) -> Path:
    if (folder / "model.safetensors").is_file():  # a copy of a repository on the Hub
        return folder / "model.safetensors"
    models = folder / "models" if (folder / "models").is_dir() else folder
    names = (re.fullmatch(r"(.*)-seed(\d+)\.safetensors", p.name) for p in models.iterdir())
    saved = sorted((name[1], int(name[2]), name[0]) for name in names if name)
    if not saved:
        raise InputError(
            f"{folder} holds no trained model. Name a finished run's folder (in a sweep, one "
            f"point's), or a safetensors file."
        )
    first, last = (models / saved[end][2] for end in (0, -1))
    if saved[0][0] != saved[-1][0]:
        raise InputError(
            f"{folder} holds the models of several algorithms. Name one, such as {first} or {last}."
        )
    return first


def _download(text: str) -> Path:
    address = hub.Address.of(text)
    return hub.download_file(address, address.file or "model.safetensors")
