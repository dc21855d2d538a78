"""The CUDA copy stream and the pinned host tier, which only a GPU can check."""

import threading

import pytest
import torch

from warmturn.ops.cuda.capture import cuda_capturer
from warmturn.store.copy_streams import CudaCopyStream
from warmturn.store.host import HostTier

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

CUDA = torch.device("cuda:0")
LONG_KERNEL = 2 * 10**9  # clock cycles, which is about a second


@pytest.fixture
def host():
    tier = HostTier(2**20, CUDA)
    assert tier._block.is_pinned()
    yield tier._block.zero_()
    tier.close()
    assert not tier._block.is_pinned()


def test_a_copy_waits_for_the_work_before_its_mark_and_for_no_later_work(host):
    stream = CudaCopyStream(CUDA)
    pages = torch.zeros_like(host, device=CUDA).fill_(1)
    torch.cuda._sleep(LONG_KERNEL // 10)
    pages.fill_(7)
    mark = stream.mark()
    torch.cuda._sleep(LONG_KERNEL)
    stream.wait_for(mark)
    stream.transfer(host, pages)
    assert not torch.cuda.current_stream().query()
    assert (host == 7).all()
    torch.cuda.synchronize()


@pytest.mark.parametrize("pinned", [True, False])
def test_another_thread_can_copy_while_a_graph_is_captured(host, pinned):
    stream = CudaCopyStream(CUDA)
    target = host if pinned else host.clone()
    pages = torch.full_like(host, 7, device=CUDA)
    doubled = torch.empty_like(pages)
    stream.wait_for(stream.mark())

    def forward():
        doubled.copy_(pages * 2)
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=stream.transfer, args=(target, pages))
            thread.start()
            thread.join()

    replay = cuda_capturer(CUDA)(forward)
    assert (target == 7).all()
    pages.fill_(3)
    replay()
    assert (doubled == 6).all()
