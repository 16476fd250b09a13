import pytest


@pytest.fixture(autouse=True)
def _described_gpus_choose_for_themselves(monkeypatch):
    monkeypatch.delenv("FLASH_EXT_FORCE_ARCH", raising=False)
