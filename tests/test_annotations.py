"""Tags, spans and questions as their tools export them, and long rows under the default settings."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, Features, List, Value, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GemmaTokenizer

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.core.tasks.alignment import align, located
from that_nlp_library.tasks import Answers, Spans, TokenTags
from that_nlp_library.text_transformation import html_to_text

BERT = "google-bert/bert-base-cased"
pytestmark = pytest.mark.filterwarnings("error::that_nlp_library.core.base.errors.DataWarning")


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        if not isinstance(content, str):
            content = "\n".join(map(json.dumps, content)) if name.endswith(".jsonl") else json.dumps(content)
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.fixture
def bert(load_tokenizer):
    return load_tokenizer(BERT)


def controller(inp, task, kind=TextDataController, **options):
    return kind({"train": inp}, task=task, val_ratio=None, verbose=False, num_proc=1, **options)


def texts_of(inp, task, **options):
    return controller(inp, task, **options).do_all_preprocessing(shuffle_trn=False)["train"]


def tokenized(inp, task, tokenizer, options=None, **tokens):
    tdc = controller(inp, task, **options or {})
    return tdc, tdc.process_and_tokenize(tokenizer, shuffle_trn=False, **tokens)["train"]


def perfect(tdc, rows):
    """The logits of a model that is sure of our own labels."""
    if "labels" in rows.column_names:
        return [9 * np.eye(len(tdc.label_lists[0]))[np.maximum(labels, 0)] for labels in rows["labels"]]
    sizes = list(map(len, rows["input_ids"]))
    return [
        [(9.0 if at else 1.0) * (np.arange(size) == at) for size, at in zip(sizes, rows[side], strict=True)]
        for side in ("start_positions", "end_positions")
    ]


WORDS, TAGS = [["Oslo", "#wet"], ["#", "Lima"]], [["B-LOC", "O"], ["O", "B-LOC"]]
CONLL = {
    "2003.txt": "-DOCSTART- -X- O\n\nOslo NN B-NP B-LOC\n#wet JJ B-NP O\n\n# id = 2\n# # I-NP O\nLima NN I-NP B-LOC",
    "klue.tsv": "## a\t<Oslo:LOC> wet\nOslo\tB-LOC\n#wet\tO\n\n#\tsecond\n#\tO\nLima\tB-LOC\n",
    "uner.iob2": "# text = a\n1\tOslo\tB-LOC\t-\tann\n2\t#wet\tO\t-\t-\n\n1\t#\tO\t-\t-\n2\tLima\tB-LOC\t-\tann\n",
    "header.tsv": "tokens\ttags\nOslo\tB-LOC\n#wet\tO\n\n#\tO\nLima\tB-LOC\n",
    "joined.train": "\ufeffOslo B-LOC\r\n#wet O\r\n\r\n\ufeff# O\r\nLima B-LOC\r\n",
    "spacy.iob": "Oslo|NNP|B-LOC #wet|JJ|O\n#|SYM|O Lima|NNP|B-LOC\n",
    "bars.txt": "Oslo|B-LOC\n#wet|O\n\n#|O\nLima|B-LOC\n",
    "plus.conllu": "# global.columns = ID FORM TAGS\n1\tOslo\tB-LOC\n2\t#wet\tO\n\n1\t#\tO\n2\tLima\tB-LOC\n",
    "lists.tsv": "tokens\ttags\n['Oslo' '#wet']\t['B-LOC' 'O']\n['#' 'Lima']\t['O' 'B-LOC']\n",
}


@pytest.mark.parametrize("name", CONLL)
def test_a_layout_of_tags(name, saved):
    assert texts_of(saved(name, CONLL[name]), TokenTags())[:] == {"tokens": WORDS, "tags": TAGS}


ONTONOTES = (
    "#begin document (d); part 000\nd 0 0 Oslo NNP (TOP(S(NP*) (LOC) (ARG0*) -\nd 0 1 #wet JJ (VP*))) * (V*) -\n\n"
    "d 0 0 # VB (TOP(NP* * (V*) -\nd 0 1 Lima NNP *)) (LOC) (ARG1*) -\n\n#end document\n"
)
GERMEVAL = "#\tnews\t[2009]\t\n1\tOslo\tB-LOC\tO\n2\t#wet\tO\tO\n\n#\tnews\t[2009]\t\n1\t#\tO\tO\n2\tLima\tB-LOC\tB-X\n"


@pytest.mark.parametrize("text", [GERMEVAL, ONTONOTES], ids=["germeval", "ontonotes"])
def test_the_advice_for_several_tag_fields_works(text, saved):
    with pytest.raises(ValueError, match=r"a.txt could be the tag.*B-LOC") as error:
        controller(saved("a.txt", text), TokenTags())
    columns = json.loads(re.search(r"columns=(\{.*\})", str(error.value))[1].replace("'", '"'))
    rows = texts_of(saved("a.txt", text), TokenTags(), read_options={"columns": columns})
    assert rows[:] == {"tokens": WORDS, "tags": TAGS}


@pytest.mark.parametrize("middle", [" -X- _", ""])
def test_a_tag_may_hold_a_space(middle, saved):
    rows = texts_of(saved("a.conll", f"Winter{middle} B-Heading 1\nsale{middle} O\n"), TokenTags())
    assert rows[0] == {"tokens": ["Winter", "sale"], "tags": ["B-Heading 1", "O"]}


def test_what_to_csv_writes_is_read_back(tmp_path):
    rows = {
        "tokens": [["It's", "Oslo"] * 30],
        "tags": [[0, 1] * 30],
        "text": ["In Oslo and Lima"],
        "spans": [[{"start": 3, "end": 7, "label": "A"}, {"start": 12, "end": 16, "label": "B"}]],
        "question": ["Where?"],
        "answers": [{"text": ["Oslo", "Lima"], "answer_start": [3, 12]}],
    }
    Dataset.from_dict(rows).to_csv(path := tmp_path / "a.csv")
    for task in (TokenTags(), Spans(), Answers(context="text")):
        found = texts_of(path, task)[:]
        assert found == {name: rows[name] for name in found}


def test_nested_words_are_refused_with_their_row(saved):
    with pytest.raises(ValueError, match=r"flat list in 'tokens'.*a.jsonl, at line 1"):
        texts_of(saved("a.jsonl", [{"tokens": [["So"], ["warm"]], "tags": [["O"], ["O"]]}]), TokenTags())


def test_a_dash_is_no_label_only_beside_prefixes(bert):
    tdc, rows = tokenized({"tokens": [["a", "b"], ["c"]], "tags": [["U-LOC", "O"], ["-"]]}, TokenTags(), bert)
    assert (tdc.label_lists, rows[1]["labels"]) == ([["O", "U-LOC"]], [-100] * 3)
    assert controller({"tokens": [["a", "b"]], "tags": [["+", "-"]]}, TokenTags()).label_lists == [["+", "-"]]


@pytest.mark.parametrize("letters", ["SBIE", "UBIL", "SBME"])
def test_all_subwords_keep_each_entity_one(letters, bert):
    single, begin, inside, end = (f"{letter}-X" for letter in letters)
    source = {"tokens": [["Tromsø", "and"] + ["Tromsø"] * 3], "tags": [[single, "O", begin, inside, end]]}
    tdc, rows = tokenized(source, TokenTags(subwords="all"), bert)
    size = len(bert.tokenize("Tromsø"))
    expected = [begin, *[inside] * (size - 2), end, "O", begin, *[inside] * (3 * size - 2), end]
    assert [tdc.id2label[label] for label in rows[0]["labels"][1:-1]] == expected
    assert tdc.decode(perfect(tdc, rows), rows=rows) == source["tags"]
    with pytest.raises(ValueError, match="also needs the classes"):
        texts_of({"tokens": [["a"]], "tags": [[single]]}, TokenTags(subwords="all"), class_names_predefined=[single])


@pytest.mark.parametrize("tag", [Value("string"), ClassLabel(names=["O"])], ids=["found", "given"])
def test_strings_at_inference_are_sentences_unless_train_words_have_spaces(tag, bert):
    for word, expected in ("Ann", [["Hà", "Nội"], ["đẹp"]]), ("Sài Gòn", [["Hà Nội", "đẹp"]]):
        features = Features(tokens=List(Value("string")), tags=List(tag))
        tdc, _ = tokenized(Dataset.from_dict({"tokens": [[word]], "tags": [["O"]]}, features), TokenTags(), bert)
        assert tdc.prepare_test_dataset_from_raws(["Hà Nội", "đẹp"])["tokens"][:] == expected
        assert tdc.prepare_test_dataset_from_raws(["so", "soft"])["tokens"][:] == [["so", "soft"]]


def test_words_keep_their_spaces_with_sentencepiece():
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "a", "b", "▁a", "▁b"]
    gemma = GemmaTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=[("▁", "a"), ("▁", "b")])
    _, rows = tokenized({"tokens": [["a", "b"]], "tags": [["O", "O"]]}, TokenTags(), gemma)
    assert gemma.convert_ids_to_tokens(rows[0]["input_ids"])[-2:] == ["▁a", "▁b"]


def region(start, end, label):
    return {"type": "labels", "from_name": "label", "value": {"start": start, "end": end, "labels": [label]}}


OSLO, WOOL = "Sewn in Oslo", "Soft wool"
SPAN_EXPORTS = {
    "prodigy": [
        {"text": OSLO, "spans": [{"start": 8, "end": 12, "label": "LOC", "text": "Oslo"}], "answer": "accept"},
        {"text": "Warm", "spans": [{"start": 0, "end": 4, "label": "BAD"}], "answer": "reject"},
        {"text": WOOL, "answer": "accept"},
    ],
    "prodigy spans": [
        {"text": OSLO, "spans": [{"start": 8, "end": 12, "label": "LOC", "answer": "accept"}], "answer": "accept"},
        {"text": WOOL, "spans": [{"start": 0, "end": 4, "label": "BAD", "answer": "reject"}], "answer": "accept"},
        {"text": "Warm", "answer": "ignore"},
    ],
    "doccano": [{"text": OSLO, "label": [[8, 12, "LOC"]], "Comments": []}, {"text": WOOL, "label": []}],
    "doccano 1.3": [{"data": OSLO, "label": [[8, 12, "LOC"]]}, {"data": WOOL, "label": []}],
    "doccano relations": [
        {"text": OSLO, "entities": [{"id": 0, "start_offset": 8, "end_offset": 12, "label": "LOC"}], "relations": []},
        {"text": WOOL, "entities": [], "relations": []},
    ],
    "label studio": [
        {"data": {"text": OSLO}, "annotations": [{"result": [region(8, 12, "LOC"), {"type": "relation"}]}]},
        {"data": {"text": "Warm"}, "annotations": [{"result": [], "was_cancelled": True}]},
        {"data": {"text": WOOL}, "annotations": [{"result": []}], "predictions": [{"result": [region(0, 4, "BAD")]}]},
    ],
    "label studio minimal": [
        {"text": OSLO, "label": [{"start": 8, "end": 12, "text": "Oslo", "labels": ["LOC"]}], "annotation_id": 1},
        {"text": WOOL, "annotation_id": 2},
    ],
    "spacy": [[OSLO, {"entities": [[8, 12, "LOC"]]}], [WOOL, {"entities": []}]],
}


@pytest.mark.parametrize("tool", SPAN_EXPORTS)
def test_a_layout_of_spans(tool, saved, bert):
    export = SPAN_EXPORTS[tool]
    expected = {"text": [OSLO, WOOL], "spans": [[{"start": 8, "end": 12, "label": "LOC"}], []]}
    for inp in saved("a.json", export), saved("a.jsonl", export), export if tool == "spacy" else pd.DataFrame(export):
        tdc = controller(inp, Spans())
        assert tdc.do_all_preprocessing(shuffle_trn=False)["train"][:] == expected
        assert tdc.dropped == ({"rejected or skipped by its annotator": 1} if len(export) == 3 else {})
    stream = controller(path := saved("a.jsonl", export), Spans(), TextDataControllerStreaming)
    assert [row["spans"] for row in stream.process_and_tokenize(bert)["train"]] == expected["spans"]
    assert len(stream.prepare_test_dataset(path)) == len(export)


def test_spans_that_datasets_stores_as_json(saved):
    rows = [{"text": OSLO, "spans": [{"start": 8, "end": 12, "label": "LOC", key: 1}]} for key in "ab"]
    stream = load_dataset("json", data_files=str(saved("a.jsonl", rows)), streaming=True)["train"]
    assert texts_of(stream, Spans())["spans"][:] == [[{"start": 8, "end": 12, "label": "LOC"}]] * 2


def test_a_task_that_nobody_annotated_is_not_one_without_spans(saved):
    export = [SPAN_EXPORTS["label studio"][0], {"data": {"text": WOOL}, "annotations": []}]
    with pytest.warns(UserWarning, match="1 with no label"):
        assert texts_of(saved("a.json", export), Spans())["text"][:] == [OSLO]


@pytest.mark.parametrize(
    ("row", "said", "task"),
    [
        ({"body": OSLO, "marks": [[8, 12, "LOC"]]}, r"\['body', 'marks'\].*Spans\(text=", Spans("body", "marks")),
        ({"text": OSLO, "label": [[8, 12, "LOC"]], "ents": [[0, 4, "X"]]}, r"Spans\(spans=", Spans(spans="label")),
        ({"data": {"a": OSLO, "b": "x"}, "annotations": [{"result": [region(8, 12, "LOC")]}]}, "text='a'", Spans("a")),
        (
            {"data": {"text": OSLO}, "annotations": [{"result": []}, {"result": [region(8, 12, "LOC")]}]},
            "disagree.*item 1.*annotation=",
            Spans(annotation="last"),
        ),
    ],
)
def test_the_advice_for_spans_works(row, said, task, saved):
    with pytest.raises(ValueError, match=said):
        texts_of(saved("a.json", [row]), Spans())
    assert texts_of(saved("a.json", [row]), task)[0][task.spans] == [{"start": 8, "end": 12, "label": "LOC"}]


def test_a_spans_own_text_must_be_at_its_offsets():
    with pytest.raises(ValueError, match="'Oslo' should be at 0 to 4, where the text has 'Sewn'"):
        texts_of({"text": [OSLO], "spans": [[{"start": 0, "end": 4, "label": "LOC", "text": "Oslo"}]]}, Spans())


@pytest.mark.parametrize("end", [7, 2])
def test_spans_are_whole_words_unless_train_has_pieces(end, bert, tmp_path):
    tdc, rows = tokenized({"text": ["veggies"], "spans": [[[0, end, "FOOD"]]]}, Spans(), bert)
    size = len(rows[0]["input_ids"])
    tdc.save(tmp_path, data=False)
    for each in tdc, TextDataController.load(tmp_path):
        (found,) = each.decode([np.eye(3)[[0, 1] + [0] * (size - 2)]], rows=rows)
        assert [span["text"] for span in found] == ["veggies"[:end]]


def test_a_span_of_an_unseen_class_has_no_loss(bert):
    tdc, _ = tokenized({"text": [OSLO], "spans": [[[8, 12, "LOC"]]]}, Spans(), bert)
    with pytest.warns(UserWarning, match="none of the classes"):
        test = tdc.prepare_test_dataset({"text": ["wool in Oslo"], "spans": [[[0, 4, "ITEM"], [8, 12, "LOC"]]]})
    assert test[0]["labels"] == [-100, -100, 0, 1, -100]


def test_classes_are_those_of_train_in_one_spelling(bert):
    train = {"text": [OSLO, "in Oslo", "Oslo"], "spans": [[[8, 12, "LOC"]], [[3, 7, "LOC"]], [[0, 4, "loc"]]]}
    held_out = {"text": ["wool in Oslo"], "spans": [[[0, 4, "ITEM"], [8, 12, "Loc"]]]}
    inp = {"train": train, "validation": held_out}
    tdc = TextDataController(inp, task=Spans(), verbose=False)
    with pytest.warns(UserWarning, match="none of the classes: 1"):
        (row,) = tdc.process_and_tokenize(bert)["validation"]
    assert (tdc.label_lists, row["labels"]) == ([["O", "B-LOC", "I-LOC"]], [-100, -100, 0, 1, -100])


MARKUP = [
    '<a href="/wiki/{0}" title="{0}">{0}</a>',
    '<img alt="{0}"> {0}',
    "<!-- {0} -->{0}",
    "<script>{0} = 1</script> {0}",
    "https://x.org/{0} {0}",
    "@{0} {0}",
    "[{0}](/{0})",
    "{0}",
]


def without_markup(text):
    return html_to_text(re.sub(r"https://\S+|@\w+|\(/\w+\)|[][]", "", text))


@given(st.lists(st.tuples(st.text("abé", min_size=1, max_size=3), st.sampled_from(MARKUP)), min_size=1, max_size=6))
@settings(max_examples=150)
def test_words_are_followed_through_deleted_markup_that_repeats_them(parts):
    old = ""
    spans = []
    for word, form in parts:
        marked = form.format(word)
        start = len(old) + (1 if form.startswith("[") else marked.rindex(word, 0, len(marked.removesuffix("</a>"))))
        spans.append((start, start + len(word)))
        old += marked + " "
    new = without_markup(old)
    assert [located(new, align(old, new), *span) for span in spans] == [
        word.span() for word in re.finditer(r"\S+", new)
    ]


CONTEXT = "Sewn in Oslo by hand."
WHERE = {"id": 1, "question": "Where?", "answers": [{"text": "Oslo", "answer_start": 8}]}
MRQA = {"qid": "a", "question": "Where?", "detected_answers": [{"text": "oslo", "char_spans": [[8, 11]]}]}
QUESTIONS = {
    "contexts.json": [{"context": CONTEXT, "qas": [WHERE]}],
    "one.json": {"context": CONTEXT, "qas": [WHERE]},
    "articles.jsonl": [{"title": "t", "paragraphs": [{"context": CONTEXT, "qas": [WHERE]}]}],
    "mrqa.jsonl": [{"header": {"dataset": "X"}}, {"context": CONTEXT, "qas": [MRQA | {"answers": ["Norway"]}]}],
    "spaces.jsonl": [
        {"context": CONTEXT, "question": " " * 900 + "Where? ", "answers": [{"text": " Oslo", "answer_start": 8}]}
    ],
    "spare.jsonl": [WHERE | {"context": CONTEXT, "answers": {"text": ["Oslo", "Norway"], "answer_start": [7, -1]}}],
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_layout_of_questions(name, saved, roberta):
    _, (row,) = tokenized(saved(name, QUESTIONS[name]), Answers(), roberta)
    assert row["input_ids"] == roberta("Where?", CONTEXT)["input_ids"]
    assert roberta.decode(row["input_ids"][row["start_positions"] : row["end_positions"] + 1]) == " Oslo"
    assert row["answers"]["answer_start"] == ([8, -1] if name in ("mrqa.jsonl", "spare.jsonl") else [8])


def test_an_impossible_question_has_no_answer(saved):
    asked = WHERE | {"is_impossible": True}
    for rows in [{"context": CONTEXT, "qas": [asked]}], [asked | {"context": CONTEXT}]:
        assert texts_of(saved("a.json", rows), Answers())[0]["answers"]["text"] == []


LONG = " ".join(f"w{number}" for number in range(400))


def test_long_rows_become_windows_that_store_their_text_once(bert):
    start, end = LONG.index("w390"), LONG.index(" w391")
    tags = ["A", "B"] * 200
    cases = [
        (TokenTags(), {"tokens": [LONG.split()], "tags": [tags]}, "tokens", lambda found: found == tags),
        (Spans(), {"text": [LONG], "spans": [[[start, end, "X"]]]}, "text", lambda found: found[0]["text"] == "w390"),
        (
            Answers(),
            {"question": ["Who?"], "context": [LONG], "answers": [{"text": ["w390"], "answer_start": [start]}]},
            "context",
            lambda found: found["text"] == "w390",
        ),
    ]
    for task, source, long, is_right in cases:
        tdc, rows = tokenized(source | {"id": [7]}, task, bert, {"cols_to_keep": "id"}, max_length=64)
        assert rows["input_ids"][:] == tokenized(source, task, bert, max_length=64, stride=16)[1]["input_ids"][:]
        assert (rows[long][:], set(rows["id"])) == (source[long] + [None] * (len(rows) - 1), {7})
        assert is_right(tdc.decode(perfect(tdc, rows), rows=rows)[0])
        with pytest.raises(ValueError, match="lacks the first window"):
            tdc.decode(perfect(tdc, rest := rows.skip(1)), rows=rest)


@pytest.mark.parametrize("options", [{"stride": False}, {"truncation": "longest_first"}])
def test_cutting_is_asked_for_and_survives_a_save(options, bert, tmp_path):
    with pytest.warns(UserWarning, match="lost to truncation"):
        tdc, rows = tokenized(
            {"tokens": [list("abcd")], "tags": [["O"] * 4]}, TokenTags(), bert, max_length=4, **options
        )
    assert tdc.decode(perfect(tdc, rows), rows=rows) == [["O", "O", None, None]]
    tdc.save(tmp_path, data=False)
    assert len(TextDataController.load(tmp_path).prepare_test_dataset_from_raws(list("abcd"))) == 1


def test_an_answer_longer_than_the_overlap_is_trained_and_found(bert):
    answers = [" ".join(LONG.split()[first : first + 14]) for first in range(100, 130, 3)]
    source = {
        "question": ["Who?"] * 9 + ["Who " * 45],
        "context": [LONG] * 10,
        "answers": [{"text": [text], "answer_start": [LONG.index(text)]} for text in [*answers[:9], "w399"]],
    }
    tdc, rows = tokenized(source, Answers(), bert, max_length=64)
    assert [found["text"] for found in tdc.decode(perfect(tdc, rows), rows=rows)] == [*answers[:9], "w399"]


def test_logits_of_a_left_padded_trainer_are_decoded():
    from transformers.trainer_pt_utils import nested_concat

    source = {"tokens": [["a"], ["a", "b"], list("abcde")], "tags": [["X"], ["X", "O"], ["O", "X", "O", "O", "O"]]}
    tdc, rows = tokenized(source, TokenTags(), AutoTokenizer.from_pretrained(BERT, padding_side="left"))
    batches = [np.eye(2)[batch["labels"].clamp(0)] for batch in tdc.dataloader(batch_size=2, shuffle=False)]
    assert tdc.decode(nested_concat(*batches), rows=rows) == source["tags"]


def test_universal_ner(real_data, bert):
    path = real_data / "tags/uner_en_pud.iob2"
    lines = [block.splitlines() for block in path.read_text("utf-8").strip().split("\n\n")]
    fields = [[line.split("\t") for line in block if not line.startswith("#")] for block in lines]
    tdc, rows = tokenized(path, TokenTags(), bert)
    assert rows["tokens"][:] == [[word[1] for word in words] for words in fields]
    assert tdc.decode(perfect(tdc, rows), rows=rows) == [[word[2] for word in words] for words in fields]


def test_prodigys_tweets(real_data, bert):
    path = real_data / "tags/prodigy_tweets.jsonl"
    source = map(json.loads, path.read_bytes().splitlines())
    accepted = [row for row in source if row["answer"] == "accept" and row["text"].strip()]
    with pytest.warns(UserWarning, match="2 with no text"):
        tdc, rows = tokenized(path, Spans(), bert)
    found = tdc.decode(perfect(tdc, rows), rows=rows)
    assert [[(span["text"], span["label"]) for span in spans] for spans in found] == [
        [(row["text"][span["start"] : span["end"]], span["label"]) for span in row["spans"]] for row in accepted
    ]


def test_covid_qa(real_data, bert):
    tdc, rows = tokenized(
        real_data / "answers/covid_qa.json", Answers(), bert, {"read_options": {"on_bad_rows": "skip"}}
    )
    assert tdc.dropped == {"unreadable: an answer that is not at its offset": 38}
    answers = dict(zip(rows["example"], rows["answers"], strict=True)).values()
    pairs = [
        (found["text"], given["text"][0].strip())
        for found, given in zip(tdc.decode(perfect(tdc, rows), rows=rows), answers, strict=True)
    ]
    assert all(given in found for found, given in pairs)
    assert np.mean([found == given for found, given in pairs]) > 0.95  # the others end inside a token
