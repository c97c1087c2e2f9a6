"""An editable install finds every file, so only this shows what a wheel would lack."""

from configparser import ConfigParser
from pathlib import Path

ROOT = Path(__file__).parents[1]
SETUP = ConfigParser()
SETUP.read(ROOT / "setup.cfg", encoding="utf-8")


def source_files():
    lines = SETUP["options"]["package_dir"].strip().splitlines()
    paths = (path for line in lines for path in (ROOT / line.split()[-1]).rglob("[!.]*"))
    return {path for path in paths if path.is_file() and path.parent.name != "__pycache__"}


def test_setup_cfg_lists_every_package():
    folders = {file.parent.relative_to(ROOT) for file in source_files()}
    packages = {".".join(["foveal", *folder.parts]) for folder in folders}
    assert set(SETUP["options"]["packages"].split()) == packages


def test_setup_cfg_lists_every_data_file():
    listed = {
        file
        for package, patterns in SETUP["options.package_data"].items()
        for pattern in patterns.split(",")
        for file in ROOT.joinpath(*package.split(".")[1:]).glob(pattern.strip())
    }
    assert listed == {file for file in source_files() if file.suffix != ".py"}
