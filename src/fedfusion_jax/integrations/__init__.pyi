from .in_memory import fuse as fuse
from .weighing import Diagnostics as Diagnostics
