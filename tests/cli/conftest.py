import json

import pytest

from cvmc.cli import main


@pytest.fixture
def command(capsys):
    """Run cvmc in this process: its JSON if it succeeds, and else its message."""

    def command(*arguments):
        status = main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert status in (0, 2)
        assert bool(printed.out) == (status == 0)
        return json.loads(printed.out) if status == 0 else printed.err

    return command
