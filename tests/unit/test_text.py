import bz2
import gzip
import lzma
import pickle
import shutil
import zlib

import pytest

from hpcddp.data.text import split_text, warn_if_wide
from hpcddp.errors import UsageError

TEXT = "Zwölf Boxkämpfer jagen Viktor quer über den großen Sylter Deich.\r\n".encode() * 20


@pytest.fixture
def path(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    return tmp_path / "text.txt"


def joined(windows, part):
    return b"".join(bytes(item[part].tolist()) for item in windows)


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_each_byte_is_predicted_once_and_the_tail_is_held_out(path, mark):
    path.write_bytes(mark + TEXT)
    training, held = split_text(str(path), 16, 0.25)
    used = (len(TEXT) - 1) // 16 * 16
    assert joined(training, 0) + joined(held, 0) == TEXT[:used]
    assert joined(training, 1) + joined(held, 1) == TEXT[1 : used + 1]
    assert len(held) == round(used / 16 / 4)


def test_the_shortest_files(path):
    path.write_bytes(TEXT[:33])
    assert [len(part) for part in split_text(str(path), 16, None)] == [1, 1]
    path.write_bytes(TEXT[:17])
    training, held = split_text(str(path), 16, 0)
    assert (len(training), held) == (1, None)


def test_a_huge_file_is_mapped_and_its_default_holdout_bounded(path):
    with open(path, "r+b") as file:
        file.seek(2**35)
        file.write(b"!")
    training, held = split_text(str(path), 64, None)
    assert len(held) * 64 == 2**20
    assert held[-1][1][-1] == ord("!")
    assert len(training) + len(held) == 2**29


def test_pickling_leaves_the_text_behind(path):
    training, _ = split_text(str(path), 16, None)
    expected = joined(training, 0)
    pickled = pickle.dumps(training)
    assert len(pickled) < len(TEXT) / 2
    assert joined(pickle.loads(pickled), 0) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has 0 bytes"), (TEXT[:32], "has 32 bytes.*needs 33"), (gzip.compress(TEXT, mtime=0), "gzip format")],
    ids=["empty", "short", "gzip"],
)
def test_unusable_content_is_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        split_text(str(path), 16, None)


@pytest.mark.parametrize(
    ("kind", "compress"),
    [
        ("bzip2", lambda text: bz2.compress(text, 1)),
        ("bzip2", lambda text: bz2.compress(text, 9)),
        ("xz", lzma.compress),
        ("lzma", lambda text: lzma.compress(text, lzma.FORMAT_ALONE)),
        ("zlib", zlib.compress),
    ],
)
def test_compressed_text_is_refused_whatever_its_name(path, kind, compress):
    path.write_bytes(compress(TEXT))
    with pytest.raises(UsageError, match=f"in {kind} format"):
        split_text(str(path), 16, None)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_is_refused(path, kind):
    archive = shutil.make_archive(str(path.with_name("archive")), kind, path.parent, path.name)
    with pytest.raises(UsageError, match=f"in {kind} format"):
        split_text(archive, 16, None)


@pytest.mark.parametrize("start", [b"BZh9 is", b"PK is", b"x^2", b"]", "x\u0698".encode()])
def test_text_that_begins_like_an_archive_is_text(path, start):
    path.write_bytes(start + TEXT)
    assert joined(split_text(str(path), 16, 0)[0], 0).startswith(start)


@pytest.mark.parametrize(("name", "message"), [("absent.txt", "No such file"), (".", "is a folder")])
def test_unusable_paths_are_refused(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        split_text(str(tmp_path / name), 16, None)


@pytest.mark.parametrize(("encoding", "warnings"), [("utf-8", 0), ("cp1252", 0), ("utf-16", 1), ("utf-16-le", 1)])
def test_wide_encodings_get_a_warning(path, monkeypatch, encoding, warnings):
    logged = []
    monkeypatch.setattr("hpcddp.data.text.log.warning", lambda *parts: logged.append(parts))
    path.write_bytes(TEXT.decode().encode(encoding))
    warn_if_wide(str(path))
    assert len(logged) == warnings
