"""Made-up text, and the files in which people keep it."""

import csv
import gzip
import io
import json
import shutil
from itertools import pairwise

from vqcore import dialogue, sentences
from vqcore.text.choices import Choices
from vqcore.text.corpus.dataset import open_dataset
from vqcore.text.corpus.sentences import read_sentences as read_by_part
from vqcore.text.corpus.turns import turns_of
from vqcore.text.formats.records import ROOT

TEXTS = ["Oh no, the café is shut.", 'She said "wait"; we did.', "Nobody came.", "Is it far?"]
REPLIES = ["Then we go home.", "Why did she?", "Not one, you say?", "Not very."]
PAIRS = [list(pair) for pair in zip(TEXTS, REPLIES, strict=True)]


def numbered_pairs(count, word="ferry"):
    return [(f"When is {word} {number}?", f"At {number}, I hope.") for number in range(count)]


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(records, **options):
    import pyarrow.parquet

    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content, **options)
    return content.getvalue()


def write(root, files):
    """Returns the file if there is one, and otherwise the folder."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root if len(files) > 1 else root / name


def every_packing(root, name, content):
    """The file alone, as Windows saves it, compressed, in a folder and in archives."""
    plain = content.encode() if isinstance(content, str) else content
    saved = "\ufeff" + content.replace("\n", "\r\n") if isinstance(content, str) else content
    yield write(root / "folder", {name: plain})
    yield write(root / "windows", {name.upper(): saved})
    yield write(root / "packed", {f"{name}.gz": gzip.compress(plain)})
    yield root / "folder"
    for kind in "zip", "gztar":
        yield shutil.make_archive(str(root / "archive"), kind, root / "folder")


def read_parts(data, **choices):
    return read_by_part(data, Choices(**choices))[0]


def read_sentences(data, **choices):
    (lines,) = read_parts(data, **choices).values()
    return [" ".join(line.split()) for line in lines]


def read_conversations(data, limit=8, **choices):
    """The runs of turns in which each answers the one before."""
    runs = []
    with open_dataset(data, Choices(max_unpacked_mib=limit, **choices), for_pairs=True) as dataset:
        for file in dataset.files:
            last = None
            for turn in turns_of(file.records(), file.reading):
                if turn.conversation != last or turn.parent == ROOT:
                    runs.append([])
                runs[-1].append(" ".join(turn.text.split()))
                last = turn.conversation
    return runs


def read_pairs(data, **choices):
    return [list(pair) for run in read_conversations(data, **choices) for pair in pairwise(run)]


def sentence_report(data, **options):
    return sentences.train(data, dry_run=True, preset="classic", codebook_size=2, **options)


def dialogue_report(data, **options):
    return dialogue.train(data, dry_run=True, progress=False, **{"min_count": 1, **options})
