"""distrax, imported without the TensorFlow that it would load if it could and does not need.

That saves seconds and hundreds of megabytes wherever TensorFlow happens to be installed.
"""

import sys

_hidden = "tensorflow" not in sys.modules
if _hidden:
    sys.modules["tensorflow"] = None  # type: ignore[assignment]
try:
    import distrax
finally:
    if _hidden:
        del sys.modules["tensorflow"]

__all__ = ["distrax"]
