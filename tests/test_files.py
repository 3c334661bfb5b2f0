import errno

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output, require_writable


def test_output_appears_only_at_the_end(tmp_path):
    out = tmp_path / "out"
    with atomic_output(out) as temporary:
        temporary.write_text("whole")
        assert not out.exists()
    assert out.read_text() == "whole"
    assert list(tmp_path.iterdir()) == [out]


def test_a_full_disk_is_named_and_keeps_the_old_file(tmp_path):
    out = tmp_path / "out"
    out.write_text("old")
    with pytest.raises(UserError, match="no room"), atomic_output(out) as temporary:
        temporary.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert out.read_text() == "old"
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(("name", "cause"), [("missing/out", "No such file"), (".", "not a regular file")])
def test_an_unwritable_output_is_refused(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        require_writable(tmp_path / name)
