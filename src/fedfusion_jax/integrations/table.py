"""One fusion as text: the layers that were read, and a row for each client."""

import csv
import io
import textwrap
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from fedfusion_jax.integrations.weighing import Diagnostics


def describe(diagnostics: Diagnostics, labels: Sequence[str], counted: bool = True) -> str:
    """`counted` is false if the clients were only assumed to be of equal size."""
    names = ", ".join(layer.name or "(top level)" for layer in diagnostics.norm_layers)
    found = f"Normalisation layers ({len(diagnostics.norm_layers)}): {names}"
    lines = textwrap.wrap(
        found, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    if not counted:
        lines.append("No --examples were given, so the clients count as equal in size.")
    if diagnostics.warning:
        lines += textwrap.wrap(diagnostics.warning, 100)
    mains = zip(diagnostics.main_components, diagnostics.allocations, strict=True)
    columns = {
        "client": labels,
        "examples": diagnostics.examples if counted else ["-"] * len(labels),
        "FedAvg": diagnostics.shares,
        "weight": diagnostics.weights,
        "main component": [f"{at} ({row[at]:.0%})" if at >= 0 else "-" for at, row in mains],
    }
    table = tabulate(columns, "keys", "plain", ("", ".0f", ".4f", ".4f"), disable_numparse=[0])
    return "\n".join([*lines, "", table])


def allocations(diagnostics: Diagnostics, labels: Sequence[str], files: Mapping[int, str]) -> str:
    """A CSV with each client's main component's file, and its allocation to each of `files`."""
    from fedfusion_jax.results.sheets import escape  # imports pandas

    text = io.StringIO()
    sheet = csv.writer(text, lineterminator="\n")
    sheet.writerow(["client", "model", *(f"component_{component}" for component in files)])
    rows = zip(labels, diagnostics.main_components, diagnostics.allocations, strict=True)
    for label, main, row in rows:
        sheet.writerow([escape(label), files.get(main, ""), *(f"{row[at]:.6f}" for at in files)])
    return text.getvalue()
