from . import partition as partition
from .arrays import from_arrays as from_arrays
from .dataset import Dataset as Dataset
from .dealing import federate as federate
from .sources import load as load
