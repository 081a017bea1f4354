"""Print the peak memory of `fedfusion fuse` on checkpoints with ResNet-18's tensors (Linux).

Each file takes 47 MB in the temporary folder. The exit status is 1 at 1.5 GB or more.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FUSE = (
    "import argparse; from fedfusion_jax.cli import fuse as command; "
    "parser = argparse.ArgumentParser(); command.add_arguments(parser); "
    "command.run(parser.parse_args())"
)


def resnet18_convolutions():
    yield (64, 3, 7, 7)
    for before, width in [(64, 64), (64, 128), (128, 256), (256, 512)]:
        yield (width, before, 3, 3)
        yield from [(width, width, 3, 3)] * 3
        if before != width:
            yield (width, before, 1, 1)


def write_checkpoints(folder, count, suffix):
    rng = np.random.default_rng(0)
    shapes = {f"conv{at}.weight": shape for at, shape in enumerate(resnet18_convolutions())}
    shapes |= {"fc.weight": (1000, 512), "fc.bias": (1000,)}
    base = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    for client in range(count):
        tensors = {name: tensor + np.float32(client / count) for name, tensor in base.items()}
        group = np.random.default_rng(client % 5)
        for at, (width, *_) in enumerate(resnet18_convolutions()):
            tensors[f"bn{at}.num_batches_tracked"] = np.array(client)
            for name in ("weight", "bias", "running_mean", "running_var"):
                values = group.random(width) + 0.1 * rng.random(width)
                tensors[f"bn{at}.{name}"] = values.astype(np.float32)
        path = folder / f"client{client}{suffix}"
        if suffix == ".npz":
            np.savez(path, **tensors)
        else:
            save_file(tensors, path)
        yield path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--suffix", choices=[".safetensors", ".npz"], default=".safetensors")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        paths = list(write_checkpoints(Path(name), arguments.files, arguments.suffix))
        out = Path(name, f"fused{arguments.suffix}")
        command = [sys.executable, "-c", FUSE, *paths, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        size = out.stat().st_size
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{len(paths)} files of {size / 1e6:.1f} MB: peak resident memory {peak / 1e9:.2f} GB")
    sys.exit(peak >= 1.5e9)


if __name__ == "__main__":
    main()
