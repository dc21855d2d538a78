"""How long refusals are held back."""

from warmturn.server.throttle import RefusalThrottle


def test_large_refusals_in_a_row_wait_but_never_for_a_second_nor_on_an_idle_server():
    busy, idle = RefusalThrottle(lambda: True), RefusalThrottle(lambda: False)
    delays = [busy.delay(16 << 20) for _ in range(50)]
    assert delays[0] == 0 and 0.5 < max(delays) < 1
    assert not any(idle.delay(16 << 20) for _ in range(50))
