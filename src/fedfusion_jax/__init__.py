"""FedFusion and its baselines in a federated-learning simulator for JAX.

Names load on first use, so that importing the package is instant and changes no JAX setting. They
are listed in `__init__.pyi`.
"""

import lazy_loader

__version__ = "0.4.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
