import json

from click.testing import CliRunner

from foveal.pipeline import cli
from foveal.shards import open_shards
from foveal.shards.status import status_of


def test_status_counts_the_stored_photos_of_each_split(store):
    words = ["status", "--shards", str(store.folder)]
    assert "Photos: 12 train, 4 val, 4 test." in CliRunner().invoke(cli.main, words).stdout
    result = json.loads(CliRunner().invoke(cli.main, [*words, "--json"]).stdout)
    assert result["splits"] == {"train": 12, "val": 4, "test": 4}


def test_photos_that_are_not_stored_count_in_no_split(store_copy):
    store_copy.shards[0].drop_receipt("ingest")
    status = status_of(open_shards(store_copy.folder))
    assert 0 < sum(status.splits.values()) == status.stored < 20
