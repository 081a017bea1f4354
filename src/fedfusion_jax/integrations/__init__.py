"""FedFusion without the simulator: models in memory, checkpoint files and Flower.

Names load on first use. The Flower strategy needs an extra, and is in `integrations.flower`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
