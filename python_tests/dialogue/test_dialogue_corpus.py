import random
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqcore.dialogue import corpus
from vqcore.dialogue.pairs import Epoch, Pairs
from vqcore.dialogue.settings import Settings
from vqcore.errors import UserError
from vqcore.progress import Progress
from vqcore.text.choices import Choices
from vqcore.text.corpus import scan
from vqcore.text.corpus.dataset import open_dataset
from vqcore.text.corpus.pairs import Shuffle
from vqcore.training.folder import RunFolder


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(scan, "_CHUNK_PAIRS", 7)  # so that films and parts cross chunks

    def run(data, skip_unreadable=False, **overrides):
        settings = replace(Settings(min_count=1), **overrides)
        folder = RunFolder(tmp_path_factory.mktemp("stored"))
        with (
            open_dataset(data, Choices(skip_unreadable=skip_unreadable), True) as dataset,
            corpus.read_corpus(dataset, settings, Progress(False)) as made,
        ):
            made.store(folder)
        return made, folder

    return run


@pytest.fixture
def prepare(store):
    """Gives each part's pairs as text, and the corpus."""

    def run(data, **overrides):
        made, folder = store(data, **overrides)
        words = made.vocabulary
        pairs, made.stored_counts = corpus.open_training_pairs(
            folder, made.sizes["train"], len(words)
        )
        batch = pairs.batch(np.arange(len(pairs)), "cpu")
        rows = zip(batch.prompts.tolist(), batch.replies.tolist(), strict=True)
        parts = {"train": [tuple(" ".join(words.decode(side)) for side in row) for row in rows]}
        for name, file in corpus.HELD_OUT_FILES.items():
            parts[name] = [tuple(line.split("\t")) for line in made.text_files[file]]
        return parts, made

    return run


def film(name, length=3):
    return "".join(f"{name} s{index}\n" for index in range(length)) + "\n"


def wordy_film(seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices("abcdefghij", k=9)) + "\n" for _ in range(200)]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def as_split(root, train):
    return write(root, {"train.txt": train, "valid.txt": "v\nw\n", "test.txt": "t\nu\n"})


def test_pairs_cross_a_sound_but_not_a_film_or_a_long_sentence(tmp_path, prepare):
    text = "a\nb\nc c c c\nd\n[door]\ne\nf\n\n\nalone\n\ng\nh h h\n"
    parts, made = prepare(as_split(tmp_path, text), max_length=3)
    assert parts == {
        "train": [("a", "b"), ("d", "e"), ("e", "f"), ("g", "h h h")],
        "valid": [("v", "w")],
        "test": [("t", "u")],
    }
    assert made.facts["too_long"] == 1


def test_the_vocabulary_is_the_most_frequent_training_words(tmp_path, prepare):
    parts, made = prepare(as_split(tmp_path, "b a\n" * 20 + "b c\n"), vocabulary_size=4)
    assert made.vocabulary.words == ["<eos>", "<unk>", "b", "a"]
    assert made.stored_counts.tolist() == [21, 1, 21, 20]
    assert parts["train"][-1] == ("b a", "b <unk>")


def test_whole_films_are_held_out_by_the_seed(tmp_path, prepare):
    write(tmp_path, {"all.txt": "".join(film(f"f{number}") for number in range(40))})
    parts, _ = prepare(tmp_path)
    films = [{side.split()[0] for pair in part for side in pair} for part in parts.values()]
    assert list(map(len, films)) == [36, 2, 2] and len(set.union(*films)) == 40
    assert prepare(tmp_path)[0] == parts != prepare(tmp_path, seed=1)[0]


def test_few_films_are_split_into_blocks_that_share_no_sentence(tmp_path, prepare):
    parts, made = prepare(write(tmp_path, {"one.txt": film("f", 41)}))
    replies = [[int(reply[3:]) for _, reply in part] for part in parts.values()]
    assert replies == [list(range(1, 35)), [36, 37], [39, 40]]
    assert "contiguous blocks" in made.facts["split"]


def test_copies_and_other_uploads_count_once(tmp_path, prepare):
    first, second = wordy_film(0), wordy_film(1)
    upload = ["subtitles by someone\n", *(line for i, line in enumerate(first) if i % 4)]
    films = ["".join(lines) + "\n" for lines in (first, upload, second, first)]
    as_split(tmp_path, "".join(films) + film("short") * 2 + "hi\nhello\n\n" * 2)
    _, made = prepare(tmp_path)
    assert made.facts["repeated_films"] == 3 and made.sizes["train"] == 2 * 199 + 2 + 2
    assert "repeated_films" not in prepare(tmp_path, deduplicate=False)[1].facts


def test_a_film_in_two_given_parts_leaves_the_training_part(tmp_path, prepare):
    files = {"train.txt": film("a") + film("b"), "valid.txt": film("b"), "test.txt": film("c")}
    parts, _ = prepare(write(tmp_path, files))
    assert [part[-1][0] for part in parts.values()] == ["a s1", "b s1", "c s1"]
    assert list(map(len, parts.values())) == [2, 2, 2]


def test_opus_takes_the_first_readable_upload_of_a_film(tmp_path, prepare):
    def xml(name):
        return "<d>" + "".join(f"<s>{line}</s>" for line in film(name, 9).splitlines()) + "</d>"

    uploads = {"7/1": "<d>", "7/2": xml("a"), "7/3": xml("b"), "8/4": xml("c")}
    write(tmp_path, {f"raw/en/1999/{name}.xml": text for name, text in uploads.items()})
    parts, made = prepare(tmp_path, skip_unreadable=True)
    assert {prompt[0] for prompt, _ in parts["train"]} == {"a", "c"}
    assert (made.facts["broken_files"], made.facts["repeated_films"]) == (1, 1)


def test_a_broken_file_is_named_and_counted_and_leaves_no_trace(tmp_path, prepare, caplog):
    good = film("good", 30)
    late_fault = (good + film("bad", 3000)).encode() + b"\xff"
    files = {"a.txt": late_fault, "b.txt": good, "c.srt": "no cues", "d.png": "", "README": "a\nb"}
    parts, made = prepare(write(tmp_path / "mixed", files), skip_unreadable=True)
    for message in "a.txt is not utf-8", "c.srt holds no", "2 unreadable file", "2 other file":
        assert message in caplog.text
    assert parts == prepare(tmp_path / "mixed" / "b.txt")[0] and "bad" not in made.vocabulary


def test_the_zips_in_a_folder_are_read(tmp_path, prepare, caplog):
    for name in "train", "valid", "test":
        with zipfile.ZipFile(tmp_path / f"{name}.ZIP", "w") as archive:
            archive.writestr("film.txt", film(name))
            archive.writestr("film.nfo", "")
    parts, made = prepare(write(tmp_path, {"cut.zip": "PK"}), skip_unreadable=True)
    assert [part[0][0] for part in parts.values()] == ["train s0", "valid s0", "test s0"]
    assert made.facts["broken_files"] == 1
    assert "cut.zip" in caplog.text and "3 other file" in caplog.text


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"a.zip": "PK"}, "cannot read .*a.zip"),
        ({"a.txt": "a\n\nb\n\nc\n"}, "0 pair.*blank lines only between"),
        ({"a.txt": b"\xff"}, "needs encoding"),
        ({"train.txt": "a\nb", "valid.txt": "a", "test.txt": "a\nb"}, "valid part"),
        ({"train.txt": b"\xff", "valid.txt": "a\nb", "test.txt": "a\nb"}, "train.txt is not"),
    ],
)
def test_data_without_enough_pairs_is_refused(tmp_path, prepare, files, cause):
    with pytest.raises(UserError, match=cause):
        prepare(write(tmp_path, files))


def test_memory_does_not_grow_with_the_corpus(tmp_path, store, monkeypatch):
    monkeypatch.setattr(scan, "_CHUNK_PAIRS", 256)
    monkeypatch.setattr("vqcore.text.corpus.pairs._MAX_HELD_OUT", 10)
    monkeypatch.setattr("vqcore.text.sources.files._CHUNK_BYTES", 1024)
    peaks = []
    for films in 300, 300, 3000:  # the first warms the caches
        lines = ("\n".join(f"w{digit}" for digit in f"{number:04}") for number in range(films))
        write(tmp_path, {"a.txt": "\n\n".join(lines)})
        tracemalloc.start()
        store(tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 4 * 3 * 2700  # under one int32 for each further pair


@given(st.integers(1, 500), st.integers(0, 99))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(Shuffle(size, np.random.default_rng(seed))(np.arange(size))) == list(range(size))


def test_an_epoch_has_every_pair_once_in_batches_of_like_lengths():
    rng = np.random.default_rng(0)
    pairs = Pairs.from_lists(([2] * a, [3] * b) for a, b in rng.integers(1, 6, (4999, 2)))
    epoch = Epoch(pairs, len(pairs), 4, rng)
    batches = list(epoch)
    assert sorted(np.concatenate(batches)) == list(range(len(pairs)))
    assert np.array_equal(epoch[3], batches[3])
    mixed = sum(len({row[1:] for row in pairs.index[rows].tolist()}) > 1 for rows in batches)
    assert mixed < len(batches) / 10


def test_the_demo_needs_no_download(store, monkeypatch):
    pytest.importorskip("chatterbot_corpus")
    monkeypatch.setattr(scan, "_CHUNK_PAIRS", 1000)
    made, _ = store("demo")
    assert made.sizes["train"] > 800 and "computer" in made.vocabulary
