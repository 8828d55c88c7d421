import bz2
import gzip
import lzma
import shutil
import sys
import types

import pytest
from data_files import read_parts

from vqcore.errors import UserError
from vqcore.text.choices import Choices
from vqcore.text.corpus.sentences import load_corpus
from vqcore.text.sources.decoding import decode_lines

LINES = ["Zoë sells café au lait.", "Nobody buys it, sadly.", "She isn't worried."]
CLEAN = "\n".join(LINES) + "\n"


def load(data, encoding="utf-8", **options):
    defaults = {"text": "auto", "max_length": 20, "max_sentences": 0, "seed": 0}
    return load_corpus(data, Choices(encoding=encoding), **defaults | options)


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def numbered(folder, count):
    return write(folder, {"a.txt": "".join(f"line {n}\n" for n in range(count))}) / "a.txt"


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", CLEAN.encode("utf-8-sig"), "utf-8"),
        ("a.txt", CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        ("a.txt", CLEAN.replace("\n", "\r").encode(), "utf-8"),
        ("a.txt", CLEAN.replace("\n", "\n\n \t\n").encode(), "utf-8"),
        ("a.txt", CLEAN.rstrip().encode(), "utf-8"),
        ("a.txt", CLEAN.encode("utf-16"), "utf-8"),
        ("a.txt", CLEAN.encode("utf-8-sig"), "cp1252"),
        ("a.txt", CLEAN.encode("utf-32"), "utf-32"),
        ("a.txt", CLEAN.encode("cp1252"), "cp1252"),
        ("A.TXT", CLEAN.encode(), "utf-8"),
        ("A.TXT.GZ", gzip.compress(CLEAN.encode(), mtime=0), "utf-8"),
        ("a.txt.xz", lzma.compress(CLEAN.encode()), "utf-8"),
        ("a.bz2", bz2.compress(CLEAN.encode()), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert read_parts(tmp_path / name, encoding=encoding) == {"train": LINES}
    assert read_parts(tmp_path, encoding=encoding) == {"train": LINES}


def test_only_line_ends_end_a_line():
    assert decode_lines("a\x0cb\u2028c\n\nd\n".encode(), "x") == ["a\x0cb\u2028c", "", "d"]
    assert decode_lines(b"", "x") == []


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_like_its_folder(tmp_path, kind):
    contents = {"test/ptb.train.txt": "a\nb\n", "test/DEV.TXT": "c\n", "test/test.txt": "d\n"}
    folder = write(tmp_path / "corpus", contents)
    archive = shutil.make_archive(str(tmp_path / "packed"), kind, folder)
    expected = {"train": ["a", "b"], "valid": ["c"], "test": ["d"]}
    assert read_parts(archive) == read_parts(folder) == expected


def test_parts_may_be_folders(tmp_path):
    write(tmp_path, {"train/2.txt": "b", "train/1.txt": "a", "val/1.txt": "c", "test/1.txt": "d"})
    assert load(tmp_path).parts == {"train": ["a", "b"], "valid": ["c"], "test": ["d"]}


def test_other_files_are_skipped_with_a_count(tmp_path, caplog):
    others = ["README.txt", "photo.png", ".DS_Store", "__MACOSX/a.txt"]
    write(tmp_path, {"b/c.txt": "two", "a.txt": "one", **dict.fromkeys(others, "no")})
    assert read_parts(tmp_path) == {"train": ["one", "two"]}
    assert "skipped 2 other file(s)" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf\r\n \n", "is empty"),
        ("a.txt", b"one\ntwo\n", "too few sentences"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.txt", b"a\0b\n" * 9, "binary"),
        ("a.txt", CLEAN.encode("cp1252"), r"a\.txt is not utf-8 .* needs encoding"),
        ("a.txt", CLEAN.encode("utf-16-le"), "needs encoding"),
        ("a.zip", b"text", "cannot read"),
        ("a.tar.gz", b"text", "cannot read"),
        ("a.txt.xz", b"not packed at all", "cannot read"),
        ("a.txt.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_missing_text_and_unknown_encodings_are_refused(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        load(tmp_path / "nothing")
    with pytest.raises(UserError, match="no text files"):
        load(tmp_path)
    with pytest.raises(UserError, match="not a known text encoding"):
        load(numbered(tmp_path, 9), encoding="klingon")
    write(tmp_path, {"train.txt": "a", "valid.txt": "", "test.txt": "c"})
    with pytest.raises(UserError, match="the valid part"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_the_size_limit_counts_all_the_unpacked_text(tmp_path, kind):
    folder = write(tmp_path / "corpus", dict.fromkeys(["a.txt", "b.txt"], "word\n" * 120_000))
    with pytest.raises(UserError, match="past the limit of 1 MiB"):
        read_parts(shutil.make_archive(str(tmp_path / "packed"), kind, folder), max_unpacked_mib=1)


def test_the_split_is_seeded_and_loses_nothing(tmp_path):
    path = numbered(tmp_path, 200)
    first = load(path)
    assert [len(part) for part in first.parts.values()] == [180, 10, 10]
    assert len({line for part in first.parts.values() for line in part}) == 200
    assert load(path).digest() == first.digest() != load(path, seed=1).digest()


def test_a_subset_leaves_the_held_out_parts_alone(tmp_path):
    path = numbered(tmp_path, 200)
    whole, subset = load(path).parts, load(path, max_sentences=30).parts
    assert len(subset["train"]) == 30 and set(subset["train"]) < set(whole["train"])
    assert subset["test"] == whole["test"]


def test_long_lines_are_left_out_and_counted(tmp_path, caplog):
    write(tmp_path, {"a.txt": "a b c\n" * 5 + "a b c d\n" * 2})
    loaded = load(tmp_path, max_length=3)
    assert loaded.dropped["too_long"] == 2 and sum(map(len, loaded.parts.values())) == 5
    assert "left out 2 sentence(s) over the length limit" in caplog.text


def test_raw_text_is_noticed_unless_the_user_says_otherwise(tmp_path):
    write(tmp_path, {"a.txt": "Well, hello.\n" * 3})
    assert load(tmp_path).parts["train"] == ["well , hello ."]
    assert load(tmp_path, text="tokenized").parts["train"] == ["Well, hello."]


def test_penn_treebank_has_its_published_size():
    pytest.importorskip("treebank")
    ptb = load("ptb", max_length=100)
    assert ptb.tokenized
    tokens = [sum(len(line.split()) + 1 for line in part) for part in ptb.parts.values()]
    assert tokens == [929_589, 73_760, 82_430]


def test_a_missing_or_altered_treebank_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "treebank", None)
    with pytest.raises(UserError, match="pip install treebank"):
        load("ptb")
    monkeypatch.setitem(sys.modules, "treebank", types.SimpleNamespace(penn={"train": "other"}))
    with pytest.raises(UserError, match="wrong checksum"):
        load("ptb")
