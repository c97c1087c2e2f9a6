import csv
import errno
import io
import shlex
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from foveal.runtime.errors import FovealError
from foveal.runtime.files import atomic_write, inside, lock_folder
from foveal.runtime.outputs import check_may_write
from foveal.runtime.terminal import say, show_table
from foveal.runtime.text import as_csv, command, powershell_quote
from foveal.runtime.threads import map_ahead
from foveal.runtime.weights import weights_file


def test_names_stay_text_in_a_spreadsheet_and_numbers_stay_numbers():
    (row,) = csv.reader(io.StringIO(as_csv([["=1+1.jpg", "@x", 'a,"b\n', "\udcff", -1.5]])))
    assert row == ["'=1+1.jpg", "'@x", 'a,"b\n', "\\udcff", "-1.5"]


def test_names_stay_text_in_a_terminal(capsys):
    name = "[red]é\u3000:smile:\x1b[2J\n"
    say(name)
    show_table(["name"], [[name]])
    for stream in capsys.readouterr():
        assert "[red]é\u3000:smile:\\x1b[2J\\n" in stream


def test_names_stay_text_in_a_suggested_command():
    assert shlex.split(command("ls", "my shards; $(x)")) == ["ls", "my shards; $(x)"]


def test_names_stay_text_in_powershell():
    words = [r"C:\photos\a.jpg", "--top=5", "it's $HOME", "it\u2019s", "a,b", "-a.jpg", ""]
    quoted = [*words[:2], "'it''s $HOME'", "'it\u2019\u2019s'", "'a,b'", "'-a.jpg'", "''"]
    assert list(map(powershell_quote, words)) == quoted


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as file:
        file.write(b"new")
        raise ZeroDivisionError
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "out", ["run/best.pt", "run/run.json", "alias/best.pt", "new/../run/best.pt", "link", "hard"]
)
@pytest.mark.parametrize("given", ["run", "alias", "run/best.pt"])
def test_an_input_is_never_replaced_under_any_spelling(tmp_path, given, out):
    (tmp_path / "run").mkdir()
    for name in "best.pt", "run.json", "scores.json":
        (tmp_path / "run" / name).touch()
    (tmp_path / "alias").symlink_to("run")
    (tmp_path / "link").symlink_to("run/best.pt")
    (tmp_path / "hard").hardlink_to(tmp_path / "run/best.pt")
    with pytest.raises(FovealError, match="would replace the input"):
        check_may_write(tmp_path / out, True, [tmp_path / given])
    check_may_write(tmp_path / "run/scores.json", True, [tmp_path / given])


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with lock_folder(tmp_path), pytest.raises(FovealError, match="Another"), lock_folder(tmp_path):
        pass


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_dead_jobs_lock_without_flock_names_the_file_to_remove(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    folder = tmp_path / "my shards"
    folder.mkdir()
    (folder / ".lock").write_text("4242\nanother-node\n")
    with pytest.raises(FovealError, match="Another") as refusal, lock_folder(folder):
        pass
    subprocess.run(str(refusal.value).split("`")[1], shell=True, check=True)
    with lock_folder(folder):
        assert (folder / ".lock").exists()


def test_a_link_out_of_a_folder_is_not_followed(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/link").symlink_to(tmp_path)
    with pytest.raises(FovealError, match="leads outside"):
        inside(tmp_path / "store", "link/secret")


def test_threads_keep_the_order_and_stay_just_ahead():
    numbers = iter(range(100))
    squares = map_ahead(lambda n: n * n, numbers, threads=3, ahead=4)
    assert [next(squares) for _ in range(3)] == [0, 1, 4]
    assert next(numbers) == 7


def test_weights_that_cannot_be_downloaded_can_come_from_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("FOVEAL_WEIGHTS", str(tmp_path))
    with pytest.raises(FovealError, match=r"timm/own\.tag.*own\.tag\.safetensors.*FOVEAL_WEIGHTS"):
        weights_file("own.tag")
    (tmp_path / "own.tag.safetensors").write_text("<html>")
    with pytest.raises(FovealError, match="not a whole safetensors file"):
        weights_file("own.tag")
    save_file({"weight": np.zeros(1)}, tmp_path / "own.tag.safetensors")
    assert weights_file("own.tag") == tmp_path / "own.tag.safetensors"
