import pytest

from cvmc.tables import delimited, lines


@pytest.fixture(params=["cell by cell", "in bulk"])
def both_paths(request, monkeypatch):
    """Tiny blocks send small files down the path that large ones take."""
    if request.param == "in bulk":
        monkeypatch.setattr(lines, "BLOCK_BYTES", 300)
        monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 0)


@pytest.fixture
def write(tmp_path):
    def write(content, name="runs.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
