"""Products with experts' weights and with narrow weights on a GPU."""

from warmturn.ops.backend import Backend
from warmturn.ops.cuda.choice import Chooser


class GpuProducts(Backend):
    """The products of `GpuBackend`."""

    chooser: Chooser
