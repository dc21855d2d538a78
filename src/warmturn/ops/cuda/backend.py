"""The default back end on a GPU."""

from torch import Tensor

from warmturn.ops.backend import Backend, Network
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.attention import GpuAttention
from warmturn.ops.cuda.choice import Chooser
from warmturn.ops.cuda.elementwise import GpuElementwise
from warmturn.ops.cuda.graphs import DecodeGraphs
from warmturn.ops.cuda.products import GpuProducts
from warmturn.ops.cuda.recurrent import GpuRecurrent
from warmturn.ops.cuda.sparse import GpuSparse


class GpuBackend(GpuAttention, GpuSparse, GpuRecurrent, GpuProducts):
    """Owns one model's choice of kernels, and its decode graphs. Its bases have the operators."""

    fuses_elementwise = True
    graphs: DecodeGraphs

    def __init__(
        self, graphs: DecodeGraphs | None = None, *, libraries: bool = True, checks: bool = True
    ) -> None:
        """The keywords are those of `Chooser`."""
        super().__init__()
        # Any operator may fall back to torch, and stored state must outlive such a change. So by
        # default it shares torch's keys: every kernel has been checked to compute the same values.
        self.name = Backend.name if libraries else "triton"
        self.chooser = Chooser(libraries, checks)
        self.elementwise = GpuElementwise(self.chooser)
        self.graphs = graphs or DecodeGraphs()

    def chosen_kernels(self) -> dict[str, set[str]]:
        return self.chooser.chosen

    def step(self, batch: Batch, network: Network) -> Tensor:
        logits = self.graphs.run(batch, network) if self.may_capture else None
        return network(batch) if logits is None else logits
