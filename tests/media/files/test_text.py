import pytest
from widekernel.errors import InputError
from widekernel.media.files.text import read_text

TEXT = "émeu\r\n猫\n"


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
@pytest.mark.parametrize("text", [TEXT, "7", ""])
def test_text_reads_alike_however_it_was_saved(tmp_path, mark, encoding, text):
    (tmp_path / "names.txt").write_bytes((mark + text).encode(encoding))
    assert read_text(tmp_path / "names.txt") == text


@pytest.mark.parametrize(
    ("content", "place"), [("cat\némeu\n".encode("cp1252"), "names.txt, line 2"), (b"PK\3\4\24\0\6\0", "names.txt")]
)
def test_another_encoding_is_refused_with_the_fix(tmp_path, content, place):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"{place} is not UTF-8 text: save it as UTF-8"):
        read_text(tmp_path / "names.txt")
