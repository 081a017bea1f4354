"""Reading and writing run folders."""

from fedfusion_jax.results.frames import read_frame
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.results.records import Record, Run
from fedfusion_jax.results.writer import write_results

__all__ = ["Record", "Run", "read_frame", "read_run", "write_results"]
