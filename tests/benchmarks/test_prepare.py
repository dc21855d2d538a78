import gc

import pytest
from serving import save_model

from benchmarks import prepare


@pytest.mark.slow
def test_each_dialect_is_measured_in_stages(tmp_path, monkeypatch):
    monkeypatch.setitem(prepare.HISTORIES, "agent", 24)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    save_model(tmp_path)
    cases = [("own", dialect, "agent") for dialect in prepare.DIALECTS]
    _, *rows = prepare.report(str(tmp_path), cases, tokens=3000, turns=1)
    assert [row.split(" | ")[2] for row in rows] == ["fresh", "first", "appended"] * len(cases)
