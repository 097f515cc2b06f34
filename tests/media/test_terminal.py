import io

import pytest
from widekernel.media.terminal import show


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "é"), ("ascii", "\\xe9")])
def test_a_message_keeps_its_lines_and_escapes_what_a_terminal_cannot_take(encoding, shown):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    show("é\x1b[2J\n\udcff.png", stream)
    assert stream.buffer.getvalue().decode() == f"{shown}\\x1b[2J\n\\udcff.png\n"
