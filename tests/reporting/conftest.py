import pytest

from fedfusion_jax.reporting import figures


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but not laid out or drawn, which is most of a report's time."""
    monkeypatch.setattr(figures, "render", lambda *_, **__: b"")
