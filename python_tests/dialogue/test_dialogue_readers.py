import gzip
import lzma
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqcore.errors import UserError
from vqcore.text.choices import Choices
from vqcore.text.corpus.dataset import open_dataset
from vqcore.text.corpus.turns import turns_of
from vqcore.text.utterances import detokenize, split_utterance

SRT = """1
00:00:01,000 --> 00:00:02,000
{\\an8}<i>Has the ferry left, Mr. Ames?</i>

2
00:00:02,100 --> 00:00:04,000
- Not yet. The café is still open.
- Then we have time

3
00:00:04,100 --> 00:00:05,000
for <font color="red">one</font>
more cup.
"""
VTT = """WEBVTT
Kind: captions

STYLE
::cue { color: red }

first cue
00:01.000 --> 00:02.000 align:start
Has <00:01.200>the <00:01.400><c.loud>ferry</c> left, Mr. Ames?

NOTE The next cue has two speakers.

2
00:02.100 --> 00:04.000
<v Ames>Not yet. The caf&eacute; is still open.
<v Bell>Then we have time

00:04.100 --> 00:05.000
for one more cup.
"""
ASS = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:04.10,0:00:05.00,Default,,0,0,0,,Then we have time\\Nfor one more cup.
Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\i1}Has the ferry left, Mr. Ames?
Dialogue: 1,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\bord3}Has the ferry left, Mr. Ames?
Comment: 0,0:00:02.00,0:00:03.00,Default,,0,0,0,,Check this line.
Dialogue: 0,0:00:02.00,0:00:03.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9
Dialogue: 0,0:00:02.10,0:00:04.00,Default,,0,0,0,,Not yet. The café is still open.
"""
XML = """<?xml version="1.0" encoding="utf-8"?>
<document><s id="1"><time id="T1S"/>Has the ferry left, Mr. Ames?</s>
<s><w>-</w><w>Not</w><w>yet</w><w>.</w></s>
<s>The café is still open.</s>
<s>Then we have time<time id="T2E"/><time id="T3S"/>for one more cup.</s>
<meta><language>English</language></meta></document>
"""
TEXT = """Has the ferry left, Mr. Ames?
Not yet.
The café is still open.
Then we have time for one more cup.
"""
SCENE = [
    "has the ferry left , mr. ames ?",
    "not yet .",
    "the café is still open .",
    "then we have time for one more cup .",
]
FORMATS = {"srt": SRT, "vtt": VTT, "ass": ASS, "xml": XML, "txt": TEXT}


def read(path, content=None, encoding="utf-8", limit=8):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    with open_dataset(path, Choices(encoding=encoding, max_unpacked_mib=limit), True) as dataset:
        turns = [turn for file in dataset.files for turn in turns_of(file.records(), file.reading)]
    return [" ".join(split_utterance(turn.text)) for turn in turns]


def cues(*texts, pause=0):
    starts = (index * (1 + pause) for index in range(len(texts)))
    times = (f"00:00:{start:02}.000 --> 00:00:{start + 1:02}.000" for start in starts)
    return "WEBVTT\n\n" + "".join(f"{t}\n{text}\n\n" for t, text in zip(times, texts, strict=True))


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_scene_however_it_is_saved(tmp_path, suffix):
    text = FORMATS[suffix]
    assert read(tmp_path / f"a.{suffix}", text) == SCENE
    assert read(tmp_path / f"B.{suffix.upper()}", "\ufeff" + text.replace("\n", "\r\n")) == SCENE
    assert read(tmp_path / f"c.{suffix}.gz", gzip.compress(text.encode())) == SCENE
    assert read(tmp_path / f"d.{suffix}.xz", lzma.compress(text.encode())) == SCENE
    with zipfile.ZipFile(tmp_path / "e.zip", "w") as archive:
        archive.writestr(f"films/e.{suffix}", text)
    assert read(tmp_path / "e.zip") == SCENE


@pytest.mark.parametrize("suffix", ["srt", "txt"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_another_encoding_needs_the_flag(tmp_path, suffix, encoding):
    path = tmp_path / f"old.{suffix}"
    with pytest.raises(UserError, match=rf"old\.{suffix} is not utf-8.* needs encoding"):
        read(path, FORMATS[suffix].encode(encoding))
    assert read(path, encoding=encoding) == SCENE
    with pytest.raises(UserError, match="not a known text encoding"):
        read(path, encoding="zip")


def test_rolling_captions_say_each_line_once(tmp_path):
    text = cues(" \nso we", "so we\n ", "so we\nwent<00:00:02.500><c> home</c>", "went home\n42")
    assert read(tmp_path / "a.vtt", text) == ["so we", "went home", "42"]
    assert read(tmp_path / "b.vtt", cues("No.", "No.")) == ["no .", "no ."]


def test_a_line_of_spaces_ends_a_cue_that_has_text(tmp_path):
    assert read(tmp_path / "a.vtt", VTT.replace("\n", " \n")) == SCENE
    assert read(tmp_path / "a.srt", SRT.replace("\n", "\t\n")) == SCENE


def test_numbers_and_arrows_in_a_cue_are_speech(tmp_path):
    assert read(tmp_path / "a.srt", SRT + "\n4\n0:0:9,0 --> 0:0:9,5\nRoom\n12")[-1] == "room 12"
    assert read(tmp_path / "a.vtt", cues("Exit --> left")) == ["exit -- > left"]


def test_a_sentence_goes_on_over_an_ellipsis_but_not_over_a_pause(tmp_path):
    texts = "I was going...", "...to call.", "Well", "Never mind."
    assert read(tmp_path / "a.vtt", cues(*texts)) == [
        "i was going ... to call .",
        "well never mind .",
    ]
    assert len(read(tmp_path / "b.vtt", cues(*texts, pause=9))) == 4


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.tsv", '"Hi\tSay "hi"\n\n'),
        ("b.tsv", 'Prompt\tReply\t\r\n"""Hi"\t"Say ""hi"""\t\r\n\t\t\r\n'),
        ("c.tsv", 'id\tresponse\tprompt\n7\tSay "hi"\t"Hi\n'),
        ("titled.tsv", 'Greetings\t\nMay\t2020\n\nReply\tPrompt\nSay "hi"\t"Hi\n'),
        ("d.jsonl", '\ufeff{"prompt": "\\"Hi", "reply": "Say\\n\\"hi\\"", "id": 7}\n\n'),
        ("cut-emoji.jsonl", '["\\"Hi\\ud83d", "Say \\"hi\\""]'),
        ("e.jsonl", '["\\"Hi", "Say \\"hi\\""]'),
    ],
)
def test_pairs(tmp_path, name, text):
    assert read(tmp_path / name, text) == ['" hi', 'say " hi "']


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.tsv", "a?\tb\na, b\n", "a.tsv, line 2: found 1 column"),
        ("a.tsv", "1\ta\tb\n", "line 1: found 3 column"),
        ("a.jsonl", '{"prompt": "a", "reply": null}', "a.jsonl, line 1: expected"),
        ("a.jsonl", "[" * 5000, "line 1: expected"),
        ("a.xml", XML[:200], "a.xml is not OPUS XML"),
        ("a.xml", '<!DOCTYPE d [<!ENTITY e "x">]><d><s>&e;</s></d>', "never expanded"),
        ("a.ass", ASS.replace("0:00:04.10", "soon"), "not a valid .ass file"),
        ("a.srt", SRT.replace("00:00:02,100", "00:02"), "a.srt, line 6: not a cue's times"),
        ("a.vtt", VTT.replace("00:04.100", "00:04,100"), "a.vtt, line 18: not a cue's times"),
        ("a.txt.gz", "not gzip", "cannot read"),
        ("a.csv", "a,b\n", r"a.csv, line 1: found 2 column\(s\): 'a', 'b'; choose with prompt_c"),
        pytest.param("a.txt", "a" * (1 << 20), "line 1: over the limit", id="long-line"),
    ],
)
def test_broken_files_are_named(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name, text)


def test_only_what_unpacks_is_limited(tmp_path):
    content = (b"a" * 1023 + b"\n") * 1500
    assert len(read(tmp_path / "plain.txt", content, limit=1)) == 1500
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(3):
            archive.writestr(f"{number}.txt", content[: len(content) // 3])
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(tmp_path / "plain.txt", "plain.txt")
    for name in "a.txt.gz", "a.zip", "a.tgz":
        with pytest.raises(UserError, match="past the limit of 1 MiB"):
            read(tmp_path / name, limit=1)
        assert len(read(tmp_path / name, limit=2)) == 1500
    (tmp_path / "folder").mkdir()
    (tmp_path / "a.zip").rename(tmp_path / "folder" / "a.zip")
    with pytest.raises(UserError, match="past the limit of 1 MiB"):
        read(tmp_path / "folder", limit=1)


def test_film_titles_do_not_make_a_split(tmp_path):
    for title in "The Train", "Test Pilot", "Val", "Dune", "Heat", "Jaws", "Up":
        (tmp_path / f"{title}.srt").write_text(SRT, encoding="utf-8")
    with open_dataset(tmp_path, Choices(), True) as dataset:
        assert [file.part for file in dataset.files] == ["all"] * 7


@pytest.mark.parametrize(
    "names",
    [
        ("train/1999/The Test.srt", "valid/Night Train.srt", "test/a/b.srt"),
        ("dev/train.srt", "dev/valid.srt", "dev/test.srt"),
        ("train/Val.srt", "valid.srt", "test.srt"),
    ],
)
def test_folders_name_the_parts_before_titles_do(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(SRT, encoding="utf-8")
    with open_dataset(tmp_path, Choices(), True) as dataset:
        parts = {file.reading.name: file.part for file in dataset.files}
    assert [parts[f"{tmp_path}/{name}"] for name in names] == ["train", "valid", "test"]


@pytest.mark.parametrize(
    "line",
    [
        "I`il say it is\u00adn\u00b4t five o\u02bcclock...",
        "I'll say it isn't five o'clock...",
        "\x1b[1m- I'll say it isn't\x1b[0m [ sighs ] five o'clock...",
        "I\u2019ll say it isn\u2019t five o\u2019clock\u2026",
        "- I' il say it isn' t five o' clock ... ...",
        "<i> I 'll say it isn 't [ sighs ] five o'clock ... </ i>",
        "- ( Bell ) { y : i} I ' ll say it is n't five o' clock ... \u266a",
    ],
)
def test_raw_and_tokenized_text_give_the_same_tokens(line):
    assert " ".join(split_utterance(line)) == "i 'll say it is n't five o'clock ..."


@pytest.mark.parametrize(
    "text",
    [
        "I can't, but I'm sure they'd go. Won't you?",
        'She said "no" (twice), for $5 or 10%!',
        "Get 'em, I ain't waitin' for mr. bell...",
    ],
)
def test_detokenizing_gives_the_text_back(text):
    assert detokenize(split_utterance(text)) == text


@given(st.text())
def test_any_text_gives_tokens_that_are_safe_to_store_and_print(line):
    tokens = split_utterance(line)
    assert " ".join(tokens).split() == tokens
    assert not any(ord(c) < 32 or 127 <= ord(c) < 160 for c in detokenize(tokens))
