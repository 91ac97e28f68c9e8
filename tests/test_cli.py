import inspect
import json
import os
import shlex
import subprocess
import sys
import warnings

import fsspec
import pandas as pd
import pyarrow.fs
import pytest
import transformers
from datasets import load_dataset
from datasets.exceptions import DatasetGenerationError
from fsspec.implementations.local import LocalFileSystem

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.cli import main
from that_nlp_library.core.command import options
from that_nlp_library.core.prepare.out_folder import OutFolder
from that_nlp_library.core.read import cutting
from that_nlp_library.core.reporting.report import Report
from that_nlp_library.files import read_table
from that_nlp_library.text_augmentation import keyboard_typos

pytestmark = pytest.mark.filterwarnings("ignore:Dropped")
SMALL = "text,other,label,score\n" + "".join(f"Text {i} here,Reply {i},{'ab'[i % 2]},{i / 4}\n" for i in range(40))


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    """A tokenizer of single letters, which loads and saves in no time."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def prepare(tmp_path, monkeypatch, tokenizer_folder):
    """Runs the command in a scratch folder that holds small.csv. Later words win over the defaults."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.csv").write_text(SMALL)
    defaults = ["--text", "text", "--tokenizer", tokenizer_folder, "--out", "out"]
    return lambda *words: main(["prepare", *defaults, *map(str, words)])


def opened(folder="out"):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return load_dataset(folder, cache_dir="cache")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_help_imports_nothing_slow():
    code = (
        "import sys; from that_nlp_library.cli import main\n"
        "assert [main(w) for w in ([], ['prepare', '--help'], ['bench', '-h'], ['prepare', '--x'])] == [0, 0, 0, 2]\n"
        "assert not {'numpy', 'pyarrow', 'pandas', 'datasets', 'transformers', 'fsspec', 'ray'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert shown.count("examples:") == 3


def test_shards_hold_the_streamed_rows_whatever_the_workers(
    prepare, sample_csv, tokenizer_folder, tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.setattr(cutting, "_LEAST_BYTES", 2**20)
    header, _, rows = sample_csv.read_bytes().partition(b"\n")
    (tmp_path / "twice.csv").write_bytes(header + b"\n" + rows * 2)
    files = ["twice.csv", sample_csv]
    words = [*files, "--text", "Review Text", "--label", "Department Name", "--meta", "Title", "--seed", 0]
    words += ["--transform", "lower", "--augment", "keyboard_typos:p=0.5", "--group", "Clothing ID", "--max-length", 24]
    assert prepare(*words, "--num-proc", 2) == 0
    summary = capsys.readouterr().out
    assert prepare(*words, "--num-proc", 1, "--out", "again", "--quiet") == 0
    assert capsys.readouterr() == ("", "")

    tdc = TextDataControllerStreaming(
        files,
        "Review Text",
        "Department Name",
        metadatas="Title",
        content_transformations=str.lower,
        content_augmentations=keyboard_typos(p=0.5),
        group_col="Clothing ID",
        val_ratio=0.2,
        seed=0,
        verbose=False,
    )
    written = opened()
    assert list(written) == ["train", "validation"]
    assert not caplog.records
    for split, stream in tdc.process_and_tokenize(tokenizer_folder, 24).items():
        assert written[split].to_list() == list(stream)
        assert written[split].features["label"].names == tdc.label_lists[0]
        assert f"{len(written[split]):,} {split}" in summary
        assert len(contents(tmp_path / "out" / split)) == 3
        assert contents(tmp_path / "out" / split) == contents(tmp_path / "again" / split)
    assert all(f"{count:,} {reason}" in summary for reason, count in tdc.dropped.items())
    assert "Department Name" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    loaded, raw = TextDataController.load("out"), {"Review Text": ["So SOFT"], "Title": ["Nice"]}
    assert loaded.prepare_test_dataset_from_raws(raw)[0] == tdc.prepare_test_dataset_from_raws(raw)[0]


def test_the_table_of_options_follows_the_signatures():
    def parameters(function):
        return set(inspect.signature(function).parameters) - {"self"}

    def arguments(table):
        return {option.argument for option in table}

    built = {"read_options", "verbose"}
    python_only = {"label_tfm_dict", "upsampling_list", "process_metas", "metas_sep", "batch_size"}
    assert arguments(options.CONTROLLER) == parameters(TextDataController) - built - python_only
    assert arguments(options.READING) == parameters(read_table) - {"paths", "rank", "world_size"}
    when_loading = {"trn_size", "shuffle_trn", "padding"}
    assert arguments(options.TOKENS) == parameters(TextDataController.process_and_tokenize) - when_loading


class TestDeclarations:
    def test_a_folder_of_splits_and_its_leak(self, prepare, tmp_path):
        (tmp_path / "in").mkdir()
        for name, rows in {"train": "a\nb\nc", "dev": "d", "test": "a"}.items():
            (tmp_path / f"in/{name}.csv").write_text(f"text\n{rows}\n")
        (tmp_path / "config.toml").write_text("check_test_leak = false")
        for words, train in (["--check-test-leak"], 2), (["--no-check-test-leak"], 3), (["--config=config.toml"], 3):
            assert prepare("in", *words, "--overwrite") == 0
            rows = json.loads((tmp_path / "out/prepared.json").read_text())["rows"]
            assert rows == {"train": train, "validation": 1, "test": 1}

    def test_folds_hold_each_row_once(self, prepare):
        assert [prepare("small.csv", "--val-fold", f"{fold}/2", "--out", fold) for fold in range(2)] == [0, 0]
        held_out = [text for fold in range(2) for text in pd.read_parquet(f"{fold}/validation")["text"]]
        assert sorted(held_out) == sorted(pd.read_csv("small.csv")["text"])

    @pytest.mark.parametrize(
        ("content", "words", "advice"),
        [
            ("1,a,x\n2,b,y\n", "--columns y text", "--columns y=0 text=1"),
            ("text\n'a'\n'b'\n", "", "--quotechar " + shlex.quote("'")),
            ("text;x\na;1.250\nb;950\n", "--keep x", "--decimal ,"),
        ],
    )
    def test_the_advice_of_an_error_can_be_typed(self, prepare, tmp_path, capsys, content, words, advice):
        (tmp_path / "a.csv").write_text(content)
        assert prepare("a.csv", *words.split()) == 1
        assert advice in capsys.readouterr().err
        kept = [] if advice.startswith("--columns") else words.split()
        assert prepare("a.csv", *kept, *shlex.split(advice), "--val-ratio", 0) == 0
        assert list(pd.read_parquet("out/train")["text"]) == ["a", "b"]

    def test_an_exact_stratified_split(self, prepare):
        assert prepare("small.csv", "--label", "label", "--stratify", "label", "--val-ratio", 10) == 0
        assert sorted(opened()["validation"]["label"]) == [0] * 5 + [1] * 5
        assert os.path.isfile("out/report.html")

    def test_pairs_and_several_heads(self, prepare):
        words = ["--text-pair", "other", "--label", "label", "--classes", "b", "a", "--regression", "score"]
        assert prepare("small.csv", *words, "--val-ratio", 0) == 0
        (train,) = opened().values()
        assert train[1]["label"] == {"label": 0, "score": 0.25}
        assert set(train[1]["token_type_ids"]) == {0, 1}

    def test_given_splits_and_their_leaks(self, prepare, tmp_path, capsys):
        (tmp_path / "dev.csv").write_text("text,label\nTEXT 3 here,b\nUnseen,c\n")
        (tmp_path / "new.jsonl").write_text('{"text": "No label"}\n')
        assert prepare("small.csv", "--label", "label", "--validation", "dev.csv", "--test", "new.jsonl") == 0
        assert "1 repeats a validation text" in capsys.readouterr().out
        written = opened()
        assert written.num_rows == {"train": 39, "validation": 2, "test": 1}
        assert list(written["validation"]["label"]) == [1, -1]  # train has no class "c"
        assert list(written["test"]["label"]) == [None]

    def test_read_options(self, prepare, tmp_path, capsys):
        (tmp_path / "raw.csv").write_bytes("01;Café\n02;Thé\n03;one;too many\n".encode("cp1252"))
        words = ["--sep", ";", "--encoding", "cp1252", "--columns", "id", "text", "--on-bad-rows", "skip"]
        assert prepare("raw.csv", *words, "--keep", "id", "--column-types", "id=str", "--val-ratio", 0) == 0
        assert "1 unreadable: too many fields" in capsys.readouterr().out
        assert opened()["train"].select_columns(["id", "text"]).to_dict() == {
            "id": ["01", "02"],
            "text": ["Café", "Thé"],
        }

    def test_a_config_equals_its_flags(self, prepare, tmp_path):
        steps = ['replace_words:mapping={"here": "there"},word_p=1', {"step": "upper"}]
        config = {"files": "small.csv", "label": "label", "val-ratio": 0.5, "seed": 1, "augment": steps, "quiet": True}
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        assert prepare("--config", "config.json", "--seed", 2) == 0
        words = ["--label", "label", "--val-ratio", 0.5, "--seed", 2, "--augment", steps[0], "--augment", "upper"]
        assert prepare("small.csv", *words, "--out", "flags") == 0
        assert contents(tmp_path / "out/train") == contents(tmp_path / "flags/train")
        assert all(text.endswith("THERE") for text in opened()["train"]["text"])


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 2, "missing FILE"),
        ("absent.csv", 1, "no data file at 'absent.csv'"),
        ("small.csv --lable label", 2, "Did you mean --label?"),
        ("small.csv --label lable", 1, "Did you mean 'label'?"),
        ("small.csv --val-ratio 20%", 2, "a share such as 0.1"),
        ("small.csv --val-ratio 1.5", 1, "--val-ratio must be"),
        ("small.csv --val-ratio 0.00001", 1, "--val-ratio 0 makes no split"),
        ("small.csv --val-fold 5/5", 2, "from 0 to K-1"),
        ("small.csv --num-proc 0", 1, "--num-proc must be"),
        ("small.csv --max-length 2", 1, "--max-length 2 leaves no room"),
        ("small.csv --augment keybord_typos", 2, "Did you mean 'keyboard_typos'?"),
        ("small.csv --augment keyboard_typos:prob=1", 2, "prob"),
        ("small.csv --augment keyboard_typos:p=half", 2, "keyboard_typos:p=half"),
        ("small.csv --label label --classes a", 1, "'b' is not one of the classes"),
        ("small.csv --regression label", 1, "row 0 of small.csv"),
        ("small.csv --stratify label --engine ray", 1, "--engine local"),
        ("small.csv --tokenizer ./absent", 1, "Cannot load the tokenizer"),
        ("small.csv --config absent.toml", 1, "absent.toml: No such file"),
        ("small.csv --out small.csv", 1, "is a file"),
        ("small.csv --out . --overwrite", 1, "holds the input"),
        ("small.csv --out memory://run[1]", 1, "taken for a pattern"),
        ("small.csv --column-types score", 2, "COL=TYPE"),
        ("small.csv ragged.csv", 1, "--on-bad-rows skip"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(prepare, tmp_path, capsys, words, status, said):
    (tmp_path / "ragged.csv").write_text(SMALL + "a,b,c,d,e\n")
    assert prepare(*words.split(), "--quiet") == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("that-nlp: error: ")
    assert said in line
    assert sorted(os.listdir(tmp_path)) == ["ragged.csv", "small.csv"]


def test_advice_on_a_tasks_argument_works_as_it_is_typed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    answer = {"role": "assistant", "content": "Four.", "reasoning_content": "Two and two."}
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "2+2?"}, answer]}))
    words = "prepare chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --val-ratio 0 --out out".split()
    assert main([*words, "--task", "Chat"]) == 1
    assert "--task NAME:chat_template=FILE.jinja, or --task NAME:reasoning=drop to" in capsys.readouterr().err
    assert main([*words, "--task", "Chat:reasoning=drop"]) == 0
    assert opened().num_rows == {"train": 1}


class TestTheFolder:
    def test_only_a_finished_run_replaces_an_earlier_one(self, prepare, tmp_path, monkeypatch):
        assert prepare("small.csv") == 0
        earlier = contents(tmp_path / "out")
        assert prepare("small.csv", "--val-ratio", 0) == 1
        assert prepare("out/train", "--overwrite") == 1
        with monkeypatch.context() as patch:
            patch.setattr(Report, "save", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            assert prepare("small.csv", "--val-ratio", 0, "--overwrite") == 130
        assert contents(tmp_path / "out") == earlier
        assert prepare("small.csv", "--val-ratio", 0, "--overwrite") == 0
        assert opened().num_rows == {"train": 40}
        assert len(list(tmp_path.glob("out/parts-*"))) == 1

    def test_overwriting_deletes_only_what_we_wrote(self, prepare, tmp_path):
        assert prepare("small.csv") == 0
        (parts,) = tmp_path.glob("out/parts-*")
        names = ("train/000009-000000.parquet", "validation/notes/a.csv", "README.md", ".earlier-notes")
        mine = [parts / "notes.txt", *(tmp_path / "out" / name for name in names)]
        for path in mine:
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")
        assert prepare("small.csv", "--overwrite") == 0
        assert {path.read_text() for path in mine} == {"mine"}
        assert os.listdir(parts) == ["notes.txt"]

    def test_a_failed_report_does_not_cost_the_shards(self, prepare, monkeypatch, capsys):
        monkeypatch.setattr(Report, "save", lambda *_: 1 / 0)
        assert prepare("small.csv") == 0
        said = capsys.readouterr()
        assert "that-nlp: warning: The data is prepared, but its report failed" in said.err
        assert "report.html" not in said.out
        assert sum(opened().num_rows.values()) == 40

    def test_a_folder_of_other_files_is_never_replaced(self, prepare, tmp_path):
        (tmp_path / "out/train").mkdir(parents=True)
        (tmp_path / "out/train/mine.parquet").write_text("mine")
        (tmp_path / "out/prepared.json").write_text("{}")
        before = contents(tmp_path / "out")
        assert prepare("small.csv", "--overwrite") == 1
        assert contents(tmp_path / "out") == before

    def test_a_failure_while_moving_puts_the_earlier_output_back(self, prepare, monkeypatch, tmp_path):
        assert prepare("small.csv") == 0
        before, move = contents(tmp_path / "out"), LocalFileSystem.mv

        def failing(self, source, target, **options):
            if ".unfinished" in source and "/validation/" in target:
                raise OSError("the disk is full")
            move(self, source, target, **options)

        monkeypatch.setattr(LocalFileSystem, "mv", failing)
        assert prepare("small.csv", "--overwrite", "--seed", "1") == 1
        assert contents(tmp_path / "out") == before

    def test_a_run_cut_off_while_moving_does_not_look_whole(self, prepare, monkeypatch):
        move = LocalFileSystem.mv

        def failing(self, source, target, **options):
            if "/validation/" in target:
                patch.setattr(OutFolder, "_move", lambda *_: os.listdir("the disk is gone"))
                raise OSError("the disk is gone")
            move(self, source, target, **options)

        with monkeypatch.context() as patch:
            patch.setattr(LocalFileSystem, "mv", failing)
            assert prepare("small.csv") == 1
        assert os.path.isdir("out/train")
        with pytest.raises((DatasetGenerationError, ValueError)):
            opened()
        with pytest.raises(FileNotFoundError):
            TextDataController.load("out")
        assert prepare("small.csv", "--overwrite") == 0
        assert sum(opened().num_rows.values()) == 40

    def test_a_killed_run_leaves_a_folder_that_counts_as_empty(self, prepare, tmp_path):
        (tmp_path / "out/.unfinished-0123456789ab/train").mkdir(parents=True)
        pd.DataFrame({"text": ["stale"]}).to_parquet("out/.unfinished-0123456789ab/train/0.parquet")
        with pytest.raises(FileNotFoundError):
            opened()
        assert prepare("small.csv") == 0
        assert not list(tmp_path.glob("out/.*"))

    def test_a_name_is_never_a_pattern(self, prepare, tmp_path):
        assert prepare("small.csv", "--out", "run1") == 0
        other = contents(tmp_path / "run1")
        assert prepare("small.csv", "--out", "run[1]") == prepare("small.csv", "--out", "run[1]", "--overwrite") == 0
        assert contents(tmp_path / "run1") == other
        assert contents(tmp_path / "run[1]/train") == contents(tmp_path / "run1/train")
        assert sorted(name[:6] for name in os.listdir("run[1]")) == sorted(name[:6] for name in os.listdir("run1"))

    def test_a_url(self, prepare, tmp_path):
        url, memory = f"memory://{tmp_path.name}/out", fsspec.filesystem("memory")
        assert prepare("small.csv", "small.csv", "--out", url, "--num-proc", 1) == 0
        assert prepare("small.csv", "--out", url, "--overwrite") == 0
        memory.get(url, "copy", recursive=True)
        memory.rm(url, recursive=True)
        assert sum(opened("copy").num_rows.values()) == 40


def test_a_pyarrow_file_system(tmp_path):
    store = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    with OutFolder("bucket/out", False, filesystem=store).writing() as draft:
        draft.write("train/0.parquet", b"rows")
        draft.check({"train/0.parquet": 4})
        with pytest.raises(OSError, match="missing or cut off"):
            draft.check({"train/1.parquet": 4})
    assert list(contents(tmp_path / "bucket/out").values()) == [b"rows"]


def test_bench_prints_the_comparison(prepare, capsys):
    assert main(["bench", "--dataset-name", "small.csv", "--batch-size", "8", "--columns", "text", "label"]) == 0
    shown = capsys.readouterr().out
    assert "40 rows" in shown
    assert "set up the pipeline (s)" in shown
