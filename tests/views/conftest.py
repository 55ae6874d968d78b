import pytest

pyplot = pytest.importorskip("matplotlib.pyplot")
pytest.importorskip("jinja2")


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    pyplot.close("all")
