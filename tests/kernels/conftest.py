import pytest


@pytest.fixture(autouse=True)
def no_races(capfd):
    """Some releases of the interpreters only print a race."""
    yield
    assert "RACE DETECTED" not in "".join(capfd.readouterr())
