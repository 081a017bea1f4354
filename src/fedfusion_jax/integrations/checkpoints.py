"""Read and write safetensors and `.npz` checkpoints. Nothing is ever unpickled."""

import functools
import json
import math
import shlex
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from fedfusion_jax.data import npz
from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations import quantised
from fedfusion_jax.integrations.clients import Client, Spec, stored_dtype

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CONVERT = (
    "import sys, torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() for k, v "
    "in torch.load(sys.argv[1], 'cpu', weights_only=True).items()}, sys.argv[2])"
)
_DAMAGE: tuple[type[Exception], ...] = (safetensors.SafetensorError, *npz.DAMAGE)


def open_checkpoint(path: Path) -> Client:
    """Read a file's names, shapes and dtypes. Its format is told from its content."""
    with _reading(path):
        if _is_safetensors(path):
            specs, fetch = _safetensors_specs(path), _fetch_safetensors
        elif _start(path).startswith(b"PK"):
            specs, fetch = _npz_specs(path), _fetch_npz
        elif _start(path)[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            raise _pickle_refusal(path)
        else:
            raise InputError(
                f"{path} is empty, truncated, or neither safetensors nor .npz. Save the model's "
                f"named arrays with safetensors' save_file or with numpy.savez."
            )
    if not specs:
        raise InputError(f"{path} holds no tensors. Leave it out.")
    return Client(str(path), specs, functools.partial(fetch, path))


def read_metadata(path: Path) -> dict[str, str]:
    """The strings in a safetensors header; an `.npz` has none."""
    with _reading(path):
        if not _is_safetensors(path):
            return {}
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}


def write_checkpoint(
    file: BinaryIO, suffix: str, tensors: dict[str, np.ndarray], metadata: dict[str, str]
) -> None:
    """Write safetensors if that is the suffix, and otherwise `.npz`."""
    if suffix == ".safetensors":
        for name, tensor in tensors.items():
            if tensor.dtype.name not in _DTYPES.values():
                raise InputError(f"safetensors cannot hold {name!r}, a {tensor.dtype}. Use .npz.")
        write_safetensors(file, tensors, metadata)
        return
    with zipfile.ZipFile(file, "w") as archive:  # numpy.savez reserves some names
        for name, tensor in tensors.items():
            undated = zipfile.ZipInfo(f"{name}.npy")
            with archive.open(undated, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, tensor, allow_pickle=False)


def write_safetensors(
    file: BinaryIO, tensors: dict[str, np.ndarray], metadata: dict[str, str]
) -> None:
    """Write equal tensors and metadata as equal bytes. The library orders metadata at random."""
    content = memoryview(safetensors.numpy.save(tensors, metadata or None))
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:end]))
    if metadata:
        header["__metadata__"] = dict(sorted(metadata.items()))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # keeps the tensors aligned
    file.writelines([len(text).to_bytes(8, "little"), text, content[end:]])


@contextmanager
def _reading(path: Path, tensor: str | None = None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        where = f" at tensor {tensor!r}" if tensor else ""
        raise InputError(
            f"{path} is truncated or damaged{where} ({error}). Copy or save it again."
        ) from None


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


def _is_safetensors(path: Path) -> bool:
    return _start(path)[4:] == b"\0\0\0\0{"  # the high bytes of the header's length, then JSON


def _pickle_refusal(path: Path) -> InputError:
    target = path.with_name(path.name.removesuffix(".pt").removesuffix(".pth") + ".safetensors")
    return InputError(
        f"{path} is a pickle, which can run code when loaded and is never read. Convert a PyTorch "
        f'state_dict with:\n  python -c "{_CONVERT}" {shlex.join([str(path), str(target)])}'
    )


def _safetensors_specs(path: Path) -> dict[str, Spec]:
    specs = {}
    with _reading(path, _first_cut_tensor(path)), safetensors.safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118 (not a dictionary)
            view = file.get_slice(name)
            if view.get_dtype() not in _DTYPES:
                raise quantised.refusal(str(path), name, view.get_dtype())
            specs[name] = Spec(tuple(view.get_shape()), _DTYPES[view.get_dtype()])
    return specs


def _first_cut_tensor(path: Path) -> str | None:
    """Where a truncated safetensors file ends, which the library's own error does not say."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        available = path.stat().st_size - 8 - length
        try:
            header = json.loads(file.read(length)) if available >= 0 else {}
            header.pop("__metadata__", None)
            ends = sorted((entry["data_offsets"][1], name) for name, entry in header.items())
            return next((name for end, name in ends if end > available), None)
        except (LookupError, TypeError, ValueError):
            return None


def _fetch_safetensors(path: Path, names: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
    with _reading(path), safetensors.safe_open(path, "numpy") as file:
        for name in names:
            yield name, file.get_tensor(name)


def _npz_specs(path: Path) -> dict[str, Spec]:
    specs = {}
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith(".pkl") for name in archive.namelist()):
            raise _pickle_refusal(path)
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if not member.filename.endswith(".npy"):
                raise InputError(
                    f"{path} is not an .npz archive: it holds {name!r}. For a Keras model, use "
                    f"numpy.savez(path, **{{v.path: v.numpy() for v in model.weights}})."
                )
            with _reading(path, name), archive.open(member) as stream:
                shape, _, dtype = npz.read_header(stream)
                if dtype.hasobject:
                    raise InputError(
                        f"{path}: tensor {name!r} is a pickle, which can run code when loaded and "
                        f"is never read. Save a flat dictionary with numpy.savez(path, **arrays)."
                    )
                if dtype == np.dtype("V1"):  # as NumPy saves float8 and int4
                    raise quantised.refusal(str(path), name, "8 bits or fewer")
                if math.prod(shape) * dtype.itemsize > member.file_size - stream.tell():
                    raise EOFError(f"too few bytes for shape {shape}")
            specs[name] = Spec(shape, stored_dtype(dtype).name)
    return specs


def _fetch_npz(path: Path, names: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
    with _reading(path), np.load(path, allow_pickle=False) as archive:
        for name in names:
            with _reading(path, name):
                tensor = archive[f"{name}.npy"]
            yield name, tensor.view(stored_dtype(tensor.dtype))
