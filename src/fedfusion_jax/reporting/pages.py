"""HTML pages that need no other file."""

import base64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from fedfusion_jax.reporting import figures


class Picture(NamedTuple):
    """A figure on a page, and the name of its PDF file if it has one."""

    source: str
    description: str
    pdf: str = ""


def picture(figure: Figure, description: str) -> Picture:
    """A figure as an image for a page."""
    svg = base64.b64encode(figures.render(figure, "svg")).decode()
    return Picture(f"data:image/svg+xml;base64,{svg}", description)


@dataclass
class Gallery:
    """Turns figures into images for the page, and keeps their PDF files by name."""

    pdfs: dict[str, bytes] = field(default_factory=dict)

    def add(self, figure: Figure, kind: str, description: str) -> Picture:
        earlier = sum(name.startswith(kind) for name in self.pdfs)
        name = f"{kind}-{earlier + 1}.pdf" if earlier else f"{kind}.pdf"
        self.pdfs[name] = figures.render(figure, "pdf", dpi=300)
        figure.set_layout_engine("none")  # laying it out once is enough, and half the work
        return picture(figure, description)._replace(pdf=name)


def render_page(template: str, **content: Any) -> str:
    """One of the templates, filled in. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedfusion_jax.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**content)
