"""Runs and studies that version 0.3 or an earlier one began.

They resume with that version's guesses about ambiguous data, and with its reading of a pretrained
checkpoint. Every later run or study holds a marker file, which it writes before its other files.
"""

from pathlib import Path

from fedfusion_jax.files import write_text

_MARKER = "begun-after-0.3"
_SUBDIRECTORIES = ("checkpoints", "tuning")


def is_legacy_run(output_directory: Path) -> bool:
    """Return whether `output_directory` holds a run or a study that has no marker file."""
    paths = [path for name in _SUBDIRECTORIES for path in output_directory.glob(f"{name}/[!.]*")]
    return bool(paths) and all(path.name != _MARKER for path in paths)


def write_marker(subdirectory: Path) -> None:
    """Write the marker file into a run's `checkpoints` or a study's `tuning` subdirectory."""
    subdirectory.mkdir(parents=True, exist_ok=True)
    write_text(subdirectory / _MARKER, "A version after 0.3 began this run. Keep this file.\n")
