"""A later build loses no photo, label or split."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from foveal.pipeline.building import build as building
from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec, folder
from foveal.runtime.errors import FovealError
from foveal.shards.labels import Scale
from foveal.shards.manifest import Manifest
from foveal.shards.recipe import Recipe
from foveal.shards.status import status_of
from tests.samples import contents, run
from tests.scenery import landscape, versions

NAMES = [f"{'ab'[n < 3]}/{n}.jpg" for n in range(8)]  # Three in b, and five in a.
SIDECAR = """<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="{}"/></rdf:RDF>"""


def save(root, photos):
    for name, photo in photos.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(root / name)


def write_table(path, scores):
    path.parent.mkdir(exist_ok=True)
    path.write_text("photo,score\n" + "".join(f"{name},{n}\n" for name, n in scores.items()))
    return path


@pytest.fixture
def root(tmp_path):
    save(tmp_path / "photos", {name: landscape(n, (96, 64)) for n, name in enumerate(NAMES)})
    return tmp_path / "photos"


@pytest.fixture
def scores():
    return {name: 1 + n % 5 for n, name in enumerate(NAMES)}


@pytest.fixture
def build(tmp_path):
    def build(source, **options):
        return build_shards(source, tmp_path / "out", **{"views": ["resized"]} | options)

    return build


def held(store):
    samples = store.samples(["resized", "photo"])
    return {
        s["id"]: (s["split"], s["score"], s["resized"].tobytes(), s["photo"].tobytes())
        for s in samples
    }


@pytest.mark.parametrize("labelled", [True, False])
def test_a_photo_outlives_its_original_until_it_is_pruned(root, scores, build, labelled):
    if labelled:
        write_table(root / "scores.csv", scores)
    source = DatasetSpec("folder", root)
    before = held(build(source))
    shutil.rmtree(root / "b")
    (root / "a/3.jpg").write_bytes(b"")
    (root / "a/4.jpg").write_bytes((root / "a/4.jpg").read_bytes()[:900])
    store = build(source, views=["resized", "padded"])
    assert held(store) == before and len(list(store.samples(["padded"]))) == 8
    assert {skip.id: skip.reason for skip in status_of(store).kept} == {
        **dict.fromkeys(NAMES[:3], "missing"),
        "a/3.jpg": "empty file",
        "a/4.jpg": "truncated or corrupt",
    }
    assert sorted(held(build(source, prune=True))) == NAMES[5:]


def test_pruning_removes_a_kept_photo_when_nothing_else_has_changed(root, build):
    source = DatasetSpec("folder", root)
    build(source)
    (root / "a/3.jpg").write_bytes(b"")
    assert "a/3.jpg" in held(build(source))
    assert "a/3.jpg" not in held(build(source, prune=True))


def test_the_last_copy_survives_a_lost_receipt_and_its_loss_stops_the_build(root, build):
    source = DatasetSpec("folder", root)
    store = build(source)
    before = held(store)
    (root / "a/3.jpg").unlink()
    (store.folder / "ingest/00000.receipt").unlink()
    store = build(source)
    assert held(store) == before
    (store.folder / "ingest/00000.tar").unlink()
    with pytest.raises(FovealError, match=r"Cannot read a/3\.jpg .*--prune"):
        build(source)
    assert len(list(store.samples(["resized"]))) == 8


def test_a_removed_row_removes_its_photo_and_a_blank_one_does_not(root, scores, build):
    source = DatasetSpec("folder", root, [write_table(root / "scores.csv", scores)])
    before = held(build(source))
    del scores["a/3.jpg"]
    write_table(root / "scores.csv", scores | {"a/6.jpg": ""})
    store = build(source)
    after = held(store)
    assert before.keys() - after.keys() == {"a/3.jpg"}
    assert after["a/6.jpg"][1] is None and not status_of(store).kept


def test_a_folder_that_vanishes_during_a_build_is_read_when_it_is_back(root, build, monkeypatch):
    source, run_jobs = DatasetSpec("folder", root), building.run_jobs

    def unmount(*arguments):
        (root / "b").rename(root.parent / "away")
        run_jobs(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(building, "run_jobs", unmount)
        assert len(held(build(source))) == 5
    (root.parent / "away").rename(root / "b")
    assert sorted(held(build(source))) == sorted(NAMES)


@pytest.mark.parametrize("table", ["photos/lists/r.csv", "r.csv", "private-client/r.csv"])
def test_a_build_without_labels_keeps_them_and_no_private_path(root, scores, build, table):
    table = write_table(root.parent / table, scores | {root.parent / "private-client/x.jpg": 3})
    source = DatasetSpec("folder", root)
    before = held(build(replace(source, labels=[table], scale="0-10")))
    store = build(source, views=["resized", "padded"])
    assert held(store) == before and str(store.manifest.scale) == "scores from 0 to 10"
    assert len(list(store.samples(["padded"]))) == 8
    manifest = (store.folder / "manifest.json").read_text()
    assert "private-client" not in manifest and str(root.parent) not in manifest

    write_table(table, scores | {"a/3.jpg": 9})
    is_found_again = "private" not in table.parent.name
    assert held(build(source))["a/3.jpg"][1] == (9 if is_found_again else 4)
    table.unlink()
    assert held(build(source)).keys() == before.keys()


def test_one_new_rating_does_not_shift_the_scale(root, scores, build):
    source = DatasetSpec("folder", root)
    write_table(root / "scores.csv", scores)
    scale = build(source).manifest.scale
    write_table(root / "scores.csv", {name: max(2, score) for name, score in scores.items()})
    store = build(source)
    assert store.manifest.scale == scale
    before = contents(store.folder)
    write_table(root / "scores.csv", scores | {"a/3.jpg": 6})
    with pytest.raises(FovealError, match="--scale"):
        build(source)
    assert contents(store.folder) == before
    assert build(replace(source, scale="1-6")).manifest.scale.ratings[-1] == 6


def test_one_new_rating_does_not_turn_good_and_bad_into_scores(root, scores, build):
    verdicts = {name: score % 2 for name, score in scores.items()}
    write_table(root / "scores.csv", verdicts)
    assert build(DatasetSpec("folder", root)).manifest.scale.kind == "binary"
    write_table(root / "scores.csv", verdicts | {"a/3.jpg": 2})
    with pytest.raises(FovealError, match="--scale=0-2"):
        build(DatasetSpec("folder", root))


def test_a_test_list_is_remembered_for_photos_that_come_later(tmp_path, build):
    root, test_list = tmp_path / "ava", tmp_path / "elsewhere/mine.txt"
    save(root, {f"images/{n}.jpg": landscape(n, (96, 64)) for n in range(10, 22)})
    (root / "AVA.txt").write_text("".join(f"1 {n} {'2 ' * 10}0 0 1\n" for n in range(10, 22)))
    test_list.parent.mkdir()
    test_list.write_text("10\n12\n14\n16\n18\n20\n")
    first = build(DatasetSpec("ava", root, test_list=test_list), limit=4)
    test_list.unlink()
    store = build(DatasetSpec("ava", root))
    assert sorted(s["id"] for s in store.samples([], "test")) == list(map(str, range(10, 22, 2)))
    assert store.manifest.protocol == first.manifest.protocol


def test_an_edited_official_list_is_read_again_and_a_lost_one_is_remembered(tmp_path, build):
    root = tmp_path / "ava"
    save(root, {f"images/{n}.jpg": landscape(n, (96, 64)) for n in range(10, 16)})
    (root / "AVA.txt").write_text("".join(f"1 {n} {'2 ' * 10}0 0 1\n" for n in range(10, 16)))

    def tested():
        return sorted(
            sample["id"] for sample in build(DatasetSpec("ava", root)).samples([], "test")
        )

    for ids in ["10"], ["10", "12"]:
        (root / "generic_test.jpgl").write_text("\n".join(ids))
        assert tested() == ids
    (root / "generic_test.jpgl").unlink()
    assert tested() == ["10", "12"]


def test_a_rebuild_on_the_stored_scale_reads_its_table_once(root, scores, build, monkeypatch):
    write_table(root / "scores.csv", scores)
    scale = build(DatasetSpec("folder", root)).manifest.scale
    write_table(root / "scores.csv", {name: max(2, score) for name, score in scores.items()})
    monkeypatch.setattr(folder, "read_tables", reads := Mock(wraps=folder.read_tables))
    assert build(DatasetSpec("folder", root)).manifest.scale == scale and reads.call_count == 1


@pytest.mark.parametrize(
    ("protocol", "source"),
    [
        ("hash of the id, 80/10/10", "hash"),
        ("AVA's official test list", "official-list"),
        ("the test list mine.txt", "test-list"),
        ("the table's split column", "table"),
    ],
)
def test_a_released_manifests_words_give_its_source_of_splits(protocol, source):
    manifest = Manifest("ava", Scale("none", ()), protocol, Recipe({}), [], [], [], 0)
    fields = json.loads(manifest.to_json())
    assert Manifest.from_json(manifest.to_json(), "").split_source == fields.pop("split_source")
    assert Manifest.from_json(json.dumps(fields), "").split_source == source


def test_photos_that_never_lost_a_row_stay(root, scores, build):
    build(DatasetSpec("folder", root))
    parts = [
        write_table(root / f"{split}.csv", {name: scores[name] for name in names})
        for split, names in (("train", NAMES[:5]), ("test", NAMES[5:7]))
    ]
    after = held(build(DatasetSpec("folder", root, parts)))
    assert sorted(after) == sorted(NAMES) and after[NAMES[7]][1] is None
    with pytest.raises(FovealError, match=r"also came from test\.csv"):
        build(DatasetSpec("folder", root, parts[:1]))


def test_a_direction_does_not_carry_over_to_another_table(root, scores, build):
    write_table(root / "ranks.csv", scores)
    build(DatasetSpec("folder", root, direction="lower"))
    (root / "ranks.csv").rename(root / "new.csv")
    with pytest.raises(FovealError, match="Give --direction"):
        build(DatasetSpec("folder", root, [root / "new.csv"]))


def give_stars(root, scores):
    for name, stars in scores.items():
        (root / f"{name}.xmp").write_text(SIDECAR.format(stars))


def labels_of(store):
    return {sample["id"]: sample["score"] for sample in store.samples([])}


def test_stars_stay_the_labels_until_the_user_names_a_table(root, scores, build, capsys):
    source, ranks = DatasetSpec("folder", root, stars=True), {n: 6 - s for n, s in scores.items()}
    give_stars(root, scores)
    build(source)
    table = write_table(root / "ranking.csv", ranks)
    assert labels_of(build(source)) == scores
    assert "Did not read ranking.csv" in capsys.readouterr().err
    assert labels_of(build(DatasetSpec("folder", root))) == scores
    assert labels_of(build(replace(source, labels=[table], label_column="score"))) == ranks
    assert labels_of(build(source)) == ranks
    assert labels_of(build(replace(source, stars_only=True))) == scores
    assert labels_of(build(source)) == scores


def test_stars_and_a_table_that_nobody_named_need_a_choice(root, scores, build):
    give_stars(root, {NAMES[-1]: 4})
    write_table(root / "ranking.csv", scores)
    with pytest.raises(FovealError, match=r"ranking\.csv.*a/7\.jpg.*--stars or --labels"):
        build(DatasetSpec("folder", root, stars=True))


def test_a_table_that_was_found_gives_way_to_no_other_and_to_no_stars(root, scores, build):
    source, table = DatasetSpec("folder", root, stars=True), write_table(root / "mine.csv", scores)
    build(source)
    give_stars(root, {NAMES[0]: 4, NAMES[1]: 1})
    other = write_table(root / "other.csv", {name: 6 - score for name, score in scores.items()})
    assert labels_of(build(source)) == scores
    for file in table, other:
        file.unlink()
        with pytest.raises(FovealError, match=r"came from mine\.csv.*--labels or --stars"):
            build(source)
        assert labels_of(build(DatasetSpec("folder", root))) == scores


def test_lost_signatures_are_made_again(root, build):
    out = build(DatasetSpec("folder", root)).folder
    before = contents(out)
    (out / "ingest/00000.signatures").unlink()
    assert contents(build(DatasetSpec("folder", root)).folder) == before


def test_copies_share_a_split_and_later_ones_move_no_photo(tmp_path, build):
    root = tmp_path / "photos"
    copies = {
        f"{kind}/{seed}.jpg": photo
        for seed in range(20)
        for kind, photo in versions(landscape(seed, (320, 240))).items()
    }
    save(root, {name: photo for name, photo in copies.items() if not name.startswith("half")})
    before = held(build(DatasetSpec("folder", root)))
    save(root, {name: photo for name, photo in copies.items() if name.startswith("half")})
    store = build(DatasetSpec("folder", root))
    after = held(store)
    assert after.items() > before.items()
    splits = np.array([after[name][0] for name in copies]).reshape(20, 4)
    assert (splits == splits[:, :1]).all() and len(np.unique(splits)) > 1

    files = contents(store.folder)
    words = "--dataset=folder", "--root", root, "--out", store.folder, "--views=resized"
    summary = run("pipeline", "build-shards", *words).stdout
    assert "near copies: 80 in 20 groups (half/0.jpg = original/0.jpg = " in summary
    assert contents(store.folder) == files
