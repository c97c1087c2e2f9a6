"""Tars and Parquet files as other programs write them."""

import io
import json
import tarfile

import pyarrow as pa
from pyarrow.parquet import write_table

from tests.samples import picture


def jpeg(number):
    picture(number, (48, 32)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_tar(path, members, form=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and its bytes, or of a name and a link's target."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=form) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.mtime = 1.5  # Like webdataset's times, it needs an extended header.
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return str(path)


def write_parquet(path, **columns):
    write_table(pa.table(columns), path)
    return str(path)


def img2dataset(folder, tars, count):
    """Tars with their metadata beside them. Returns each sample's path and key."""
    rows = []
    for shard in range(tars):
        keys = [f"{shard:05}{number:04}" for number in range(count)]
        members = []
        for number, key in enumerate(keys, shard * count):
            members += [(f"{key}.jpg", jpeg(number)), (f"{key}.json", b"{}"), (f"{key}.txt", b"a")]
        path = write_tar(folder / f"{shard:05}.tar", members)
        write_parquet(folder / f"{shard:05}.parquet", key=keys, status=["success"] * count)
        (folder / f"{shard:05}_stats.json").write_text(json.dumps({"count": count}))
        rows += [(path, key) for key in keys]
    return rows
