"""The HTML report."""

from fedfusion_jax.reporting.report import write_report

__all__ = ["write_report"]
