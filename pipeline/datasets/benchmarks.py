"""AVA and Photo.net: histograms on a known scale, for photos that are named by number."""

from dataclasses import replace

import numpy as np

from foveal.pipeline.datasets.dataset import Dataset, DatasetSpec, Protocol
from foveal.pipeline.datasets.rows import MEAN, LabelRows
from foveal.pipeline.datasets.splits import OFFICIAL_PROTOCOL, draw_validation
from foveal.pipeline.datasets.table import LabelTable, read_tables
from foveal.pipeline.photos.listing import Listing, find_file, find_labels, photos_by_stem
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, storage
from foveal.runtime.tables.formats import read_text
from foveal.runtime.tables.photo_matching import numeric_ids
from foveal.runtime.text import summarize_names
from foveal.shards.labels import AVA_SCALE, Scale
from foveal.shards.manifest import SplitSource
from foveal.shards.splits import PHOTONET_PROPORTIONS

BARE_HEADERS = {
    (10, 15): "index image c1 c2 c3 c4 c5 c6 c7 c8 c9 c10 tag_1 tag_2 challenge",
    (10, 11): "image c1 c2 c3 c4 c5 c6 c7 c8 c9 c10",
    (7, 12): "index id n mean spread c1 c2 c3 c4 c5 c6 c7",
}
TEST_LIST = "generic_test.jpgl"
TEST_SHARE, VAL_SHARE = 0.078, 0.05  # Validation's share is of the photos that are not for testing.
AVA_PROPORTIONS = ((1 - TEST_SHARE) * (1 - VAL_SHARE), (1 - TEST_SHARE) * VAL_SHARE, TEST_SHARE)
PHOTONET_SCALE = Scale("votes", AVA_SCALE.ratings[:7])


def read_ava(source: DatasetSpec, listing: Listing, photos: list[str]) -> Dataset:
    """Read AVA's votes, and split by its test list if there is one."""
    table, votes = _read(source, listing, "AVA.txt", 10)
    column = table.photo_column(source.photo_column)
    ids = numeric_ids(table.column(column))
    if not source.photo_column and column in table.matching("id") and len(table.header) > 11:
        advice = "looks like a row number. Name the ids with --photo-column."
        table.refuse([ids[:3] in (["0", "1", "2"], ["1", "2", "3"])], [column], advice)
    by_stem = photos_by_stem(photos, ("images", "image", "ava_images"))
    rows = LabelRows(table, ids, [by_stem.get(photo_id, "") for photo_id in ids])
    rows.skip_missing(photos, ".jpg")
    rows.count_votes(AVA_SCALE, votes, rows.table.numbers(votes))
    if not source.label_column and len(rows.ids) > 1:  # One row may just be stale.
        advice = "List the votes from rating 1 up with --label-column."
        rows.check_means(table.matching(MEAN), advice)
    rows.skip(np.isnan(rows.scores), "no votes")

    test_ids, protocol = _test_ids(source, listing, table.paths[0].parent)
    splits = ["test" if i in test_ids else "train" for i in rows.ids] if protocol else None
    protocol = protocol or Protocol(SplitSource.HASH, "hash of the id, in AVA's proportions")
    proportions = AVA_PROPORTIONS if splits is None else (0, 0, 0)
    dataset = rows.to_dataset(AVA_SCALE, proportions, protocol, splits)
    labels = dataset.labels
    if splits is not None:
        usable = labels.splits.count("test")
        dataset.notes.append(f"{usable:,} of the test list's {len(test_ids):,} ids are usable.")
    if any(dataset.proportions):
        advice = "To compare with published results, give it with --test-list."
        dataset.notes.insert(0, f"Found no {TEST_LIST}, so a hash splits the photos. {advice}")
    elif "val" not in labels.splits and not source.val_share:
        dataset = draw_validation(dataset, str(VAL_SHARE))
    return replace(dataset, test_ids=sorted(test_ids))


def _test_ids(
    source: DatasetSpec, listing: Listing, beside: Location
) -> tuple[set[str], Protocol | None]:
    """The ids of the test list and the protocol, which is None where no list applies."""
    path = source.test_list
    if not path and source.split_column in (None, "", "none"):
        near = (beside / TEST_LIST, beside / "aesthetics_image_lists" / TEST_LIST)
        stored = source.stored_protocol if source.test_ids else None
        # The official list is read again if it is still there.
        if not stored or stored.source is SplitSource.OFFICIAL_LIST:
            path = find_file(source.root, listing, TEST_LIST) or next(
                (path for path in near if storage(path).size()), None
            )
        if stored and not path:
            return set(source.test_ids), stored
    if not path:
        return set(), None
    ids = numeric_ids([line.strip() for line in read_text(path, source.encoding).split("\n")])
    for line, name in enumerate(ids, 1):
        if name and not name.isdigit():
            raise FovealError(f"{path}, line {line}: {name[:60]!r} is not an id. Put one per line.")
    own = Protocol(SplitSource.TEST_LIST, f"the test list {path.name}")
    return set(ids) - {""}, OFFICIAL_PROTOCOL if path.name.lower() == TEST_LIST else own


def read_photonet(source: DatasetSpec, listing: Listing, photos: list[str]) -> Dataset:
    """Read Photo.net's votes. It has no official split."""
    table, votes = _read(source, listing, "photonet_dataset.txt", 7)
    rows = _match_photonet(table, photos_by_stem(photos, ("images",)))
    rows.skip_missing(photos, ".jpg")
    counts = rows.table.numbers(votes)
    counts[(counts == -1).any(axis=1)] = 0  # The row has no histogram.
    rows.count_votes(PHOTONET_SCALE, votes, counts)
    # The stated mean often disagrees with the histogram, so it serves only rows without one.
    means = table.matching(MEAN) if np.isnan(rows.scores).any() else []
    for stated in rows.stated_means(means).values():
        usable = np.isnan(rows.scores) & (stated >= 1) & (stated <= 7)
        rows.scores[usable] = stated[usable]
    rows.skip(np.isnan(rows.scores), "no votes")
    protocol = Protocol(SplitSource.HASH, "hash of the id, in Photo.net's proportions")
    return rows.to_dataset(PHOTONET_SCALE, PHOTONET_PROPORTIONS, protocol)


def _match_photonet(table: LabelTable, photos: dict[str, str]) -> LabelRows:
    """Match all files by id or all by index: `7.jpg` may be one row's id and another's index."""
    index, naming = table.matching("index")[:1], table.source.photo_column
    by_index = bool(naming and [table.named(naming, "--photo-column")] == index)
    ids = numeric_ids(table.column(table.photo_column(None if by_index else naming)))
    indexes = numeric_ids(table.column(index[0])) if index else ids
    stems, notes = set(filter(str.isdigit, photos)), []
    as_ids, as_indexes = len(stems.intersection(ids)), len(stems.intersection(indexes))
    differ = any(a != b for a, b in zip(ids, indexes, strict=True) if a in stems or b in stems)
    if not naming and differ and as_ids <= as_indexes:
        # Every small number matches some index, so a match with an id is better evidence.
        by_index = as_indexes > as_ids and (as_indexes == len(stems) or as_indexes > 2 * as_ids)
        if not by_index and (as_ids != as_indexes or set(ids) == set(indexes)):
            problem = f"{as_ids:,} photos are named like an id, and {as_indexes:,} like an index."
            raise FovealError(f"{problem} Give --photo-column id or --photo-column index.")
        taken, other = ("index", "id") if by_index else ("id", "index")
        notes = [f"Took the photos as named by {taken}. If not, give --photo-column {other}."]
    named = zip(ids, indexes if by_index else ids, strict=True)
    files = [photos.get(f"{photo_id}-md") or photos.get(stem, "") for photo_id, stem in named]
    rows = LabelRows(table, ids, files)
    rows.notes += notes
    return rows


def _read(
    source: DatasetSpec, listing: Listing, name: str, bins: int
) -> tuple[LabelTable, list[int]]:
    """The table, and the columns of its histogram."""
    table = read_tables(source.labels or [find_labels(source.root, listing, name)], source)
    if not table.has_header and (header := BARE_HEADERS.get((bins, len(table.header)))):
        table = replace(table, header=header.split(), has_header=True)
    candidates = list(table.numbered_columns().values())
    if source.label_column:
        candidates = [table.listed(source.label_column, "--label-column")]
    if len(candidates := [columns for columns in candidates if len(columns) == bins]) != 1:
        headings = summarize_names(table.header, 20)
        problem = f"{table} needs {bins} columns of votes, and has {headings}."
        raise FovealError(f"{problem} List them with --label-column, with commas between.")
    return table, candidates[0]
