"""Rows with images: every form gives the same tokens, and every fault is found with its file and line."""

import base64
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from areno.data import load_tokenizer, prepare
from areno.data.readers.memory import write_rows
from areno.errors import InputError
from areno.recipe import load_recipe
from tests import tiny
from tests.cli.shell import areno
from tests.images import seeing

pytestmark = seeing.needs_processor

TEXT, BARE = {"type": "text", "text": "red?"}, {"type": "image"}
ANSWER = {"role": "assistant", "content": "blue"}


def asking(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER], **columns}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as changed:
        yield seeing.model_folder(tmp_path_factory.mktemp("model"), "idefics3", changed)


@pytest.fixture
def prepared(model, tmp_path):
    seeing.picture(0).save(tmp_path / "a.png")

    def run(rows, settings=None, **data):
        file = rows if not isinstance(rows, list) else tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        recipe = load_recipe({"model": str(model), "data": {"train": str(file), **data}, **(settings or {})})
        return prepare(recipe, load_tokenizer(recipe))

    return run


def test_every_form_of_a_row_gives_the_same_tokens_and_pixels(prepared, tmp_path):
    content = (tmp_path / "a.png").read_bytes()
    uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    rows = [
        asking({"type": "image", "image": "a.png"}, TEXT),
        asking({"type": "image", "path": str(tmp_path / "a.png")}, TEXT),
        asking({"type": "image", "url": (tmp_path / "a.png").as_uri()}, TEXT),
        asking({"type": "image_url", "image_url": {"url": uri}}, TEXT),
        asking(BARE, TEXT, images=["a.png"]),
        asking(TEXT, image=uri),
        {"messages": [{"role": "user", "content": "red?", "images": ["a.png"]}, ANSWER]},
    ]
    (tmp_path / "table.csv").write_text("Image,question,answer\n.\\a.png,red?,blue\n")
    stored = {"images": [{"bytes": content, "path": "gone.png"}], "prompt": "red?", "answer": "blue"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), tmp_path / "t.parquet")
    write_rows([asking(TEXT, image=seeing.picture(0))], "train_data", tmp_path / "memory.jsonl")
    sources = [rows, *(tmp_path / name for name in ("table.csv", "t.parquet", "memory.jsonl"))]
    found = [row for source in sources for row in prepared(source).train]

    messages = [seeing.said("user", tmp_path / "a.png", "red?"), seeing.said("assistant", "blue")]
    [ids] = seeing.stock_inputs(seeing.processor("idefics3"), messages)["input_ids"].tolist()
    assert [(row.sequences[0].ids.tolist(), row.images[0].content()) for row in found] == [(ids, content)] * 10


def test_a_hub_data_set_gives_its_files_undecoded(model, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    seeing.picture(0).save(tmp_path / "a.jpg")
    image = {"bytes": (tmp_path / "a.jpg").read_bytes(), "path": None}
    rows = datasets.Dataset.from_list([{"image": image, "question": "red?", "answer": "blue"}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows.cast_column("image", datasets.Image()))
    recipe = load_recipe({"model": str(model), "data": {"train": {"hub": "someone/pictures"}}})
    [row] = prepare(recipe, load_tokenizer(recipe)).train
    assert row.images[0].content() == image["bytes"]


FAULTS = {
    "no image file": asking(TEXT, image="gone.png"),
    "none of the formats": asking(TEXT, image="rows.jsonl"),
    "is a URL, and none is ever fetched": asking({"type": "image_url", "image_url": "https://example.invalid/a.png"}),
    "not valid base64": asking(TEXT, image="data:image/png;base64,a"),
    r"2 placeholder\(s\).*1 image": asking(BARE, BARE, TEXT, images=["a.png"]),
    r"1 placeholder\(s\).*0 image": asking(BARE, TEXT),
    r"1 placeholder\(s\).*2 image": asking(BARE, TEXT, images=["a.png", "a.png"]),
    "part of type 'input_audio'": asking({"type": "input_audio", "input_audio": {}}, TEXT),
    "'videos' holds audio or video": asking(TEXT, videos=["a.mp4"]),
    "the row is plain text": {"text": "red", "image": "a.png"},
    "only a user's message": {"messages": [{"role": "user", "content": "red?"}, ANSWER | {"images": ["a.png"]}]},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_told_with_its_file_and_line(prepared, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl:2: .*{message}"):
        prepared([asking(TEXT), FAULTS[message]])


def test_what_cannot_train_on_images_says_so(prepared, model, tmp_path):
    rows, text_model = [asking(TEXT, image="a.png")], str(tiny.model_folder(tmp_path / "text"))
    (tmp_path / "blind.jinja").write_text(tiny.CHATML)
    (tmp_path / "text" / "other").mkdir()
    tiny.tokenizer().save_pretrained(tmp_path / "text" / "other")
    (tmp_path / "text" / "other" / "config.json").write_text('{"model_type": "llava"}')
    for settings, data, message in [
        ({"model": text_model}, {}, "has no vision tower"),
        ({"model": f"{text_model}/other"}, {}, "trains llava on text only"),
        ({"train": {"parallel": "fsdp"}}, {}, "`train.parallel: fsdp` trains on text only"),
        ({"method": "distill", "distill": {"teacher": str(model)}}, {}, "`method: distill` trains on text only"),
        ({}, {"chat_template": str(tmp_path / "blind.jinja")}, r"writes <image> 0 time\(s\) for 1 image"),
    ]:
        with pytest.raises(InputError, match=rf"rows\.jsonl:1: .*{message}"):
            prepared(rows, settings, **data)
    with pytest.raises(InputError, match=r"model\.processor: .* has no `do_splitting`"):
        prepared([asking(TEXT)], {"model": {"name": str(model), "processor": {"do_splitting": False}}})
    assert not prepared(rows, {"model": text_model}, columns={"image": False}).has_images


def test_text_that_spells_a_placeholder_stays_text(prepared):
    data = prepared([asking({"type": "text", "text": "<image> red?"}, image="a.png")], train_on="all")
    [[sequence]], [image] = data.train[0].sides, data.train[0].images
    assert (sequence.ids == image.token).sum() == image.token_count == 20
    assert "<image> red?" in data.encoder.tokenizer.decode(sequence.ids[image.end :])
    assert not sequence.trained[image.start : image.end].any() and sequence.trained[image.end :].all()


def test_an_overlong_row_is_never_cut_inside_an_image(prepared):
    turn = asking({"type": "image", "image": "a.png"})["messages"]
    rows = [{"messages": turn * 2}, asking(TEXT)]
    first, second = prepared(rows).train[0].images
    for limit in (second.start + 1, second.end - 1):
        [sequence] = prepared(rows, max_length=limit, overlong="truncate").train[0].sequences
        assert len(sequence) == second.start and [own.end for own in sequence.images] == [first.end]
    assert not prepared(rows, max_length=second.end, overlong="split").has_images


def test_the_cache_notices_another_image_and_another_limit(prepared, tmp_path):
    rows = [asking(TEXT, image="a.png")]
    before = prepared(rows)
    seeing.picture(1).save(tmp_path / "a.png")
    assert prepared(rows).hash != before.hash
    with pytest.raises(InputError, match="has changed since"):
        before.train[0].images[0].content()
    assert prepared(rows, max_pixels=24).train[0].images[0].size == (6, 4)

    (moved := tmp_path / "moved").mkdir()
    seeing.picture(0).save(moved / "a.png")
    assert prepared(tiny.write_jsonl(moved / "rows.jsonl", rows)).hash == before.hash


def test_rows_on_one_image_stay_on_one_side_of_the_split(prepared, tmp_path):
    for number in range(4):
        seeing.picture(number).save(tmp_path / f"{number}.png")
    data = prepared(
        [{"image": f"{n % 4}.png", "question": f"{n // 4}?", "answer": "red"} for n in range(12)], eval=0.25
    )
    assert len(data.eval) == 3 and len({row.images[0].digest for row in data.eval}) == 1


def test_init_and_check_take_a_table_of_images(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeing.picture(0).save("a.png")
    (tmp_path / "rows.csv").write_text("image,question,answer\na.png,red?,blue\n,green?,stone\n")
    assert areno("init", model, "rows.csv").status == 0
    result = areno("check", "recipe.yaml", "--dump", "dump.jsonl")
    assert "[image a.png, 20 tokens]" in result.out and "1 images, which take 20 of those tokens" in result.out
    first, second = map(json.loads, (tmp_path / "dump.jsonl").read_text().splitlines())
    assert first["images"][0]["tokens"] == 20 and "images" not in second


def test_reading_text_imports_no_image_library():
    code = "import sys, areno.data; assert not {'PIL', 'torchvision'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
