"""Whole files, and the one rule for whose a file is."""

import os
from pathlib import Path

import pytest

from sb3_ppo_variants import ConfigError, files
from sb3_ppo_variants.files import Output, starts_with, write_atomically


def test_an_output_replaces_only_itself(tmp_path):
    path = tmp_path / "new" / "scores.csv"
    for content in (b"first", b"second", b"second"):
        Output(path, "table").write(content)
        assert path.read_bytes() == content
    with pytest.raises(ConfigError, match="is not a video from ppo-variants"):
        Output(path, "video")

    begun = Output(path, "table")
    path.write_text("second, with my notes")
    for attempt in (lambda: Output(path, "table", lambda _: True), lambda: begun.write(b"third"), begun.remove):
        with pytest.raises(ConfigError, match="has been changed since"):
            attempt()
    assert path.read_text() == "second, with my notes"


def test_files_without_a_record_are_known_by_their_content(tmp_path):
    for name, text in {"mine": "a,b\n", "copy": "\ufeffseed,reward\n", "empty": ""}.items():
        (tmp_path / name).write_text(text, "utf-8")
    (tmp_path / "link").symlink_to("mine")
    for name, message in {"mine": "not a table", "link": "not a table", "mine/x": "is a file", ".": "a folder"}.items():
        with pytest.raises(ConfigError, match=message):
            Output(tmp_path / name, "table", starts_with("seed,"))
    assert len(list(tmp_path.iterdir())) == 4
    for name in ("copy", "empty"):
        Output(tmp_path / name, "table", starts_with("seed,")).write(b"new")
        assert (tmp_path / name).read_text() == "new"


@pytest.mark.parametrize("refusals", [2, 100])
def test_new_content_outlasts_a_reader_that_holds_the_file(refusals, tmp_path, monkeypatch):
    """Only Windows refuses, so its error is raised here by hand."""
    replace, attempts = Path.replace, iter(range(1000))

    def held(self, target):
        if next(attempts) < refusals:
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    (tmp_path / "model.zip").write_text("old")
    monkeypatch.setattr(Path, "replace", held)
    monkeypatch.setattr(files, "_PAUSES_BEFORE_REPLACING", [0] * 5)
    if refusals == 2:
        write_atomically(tmp_path / "model.zip", b"new")
    else:
        with pytest.raises(PermissionError, match=r"Its new content is in .*model\.new\..*\.zip"):
            write_atomically(tmp_path / "model.zip", b"new")
    assert sorted(file.read_text() for file in tmp_path.glob("*.zip")) == (["new"] if refusals == 2 else ["new", "old"])


def test_a_write_protected_file_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o777)
    Path("model.zip").write_text("precious")
    Path("model.zip").chmod(0o444)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write to anything
    try:
        with pytest.raises(PermissionError, match="write-protected"):
            write_atomically(Path("model.zip"), b"new")
    finally:
        os.seteuid(user)
    assert Path("model.zip").read_text() == "precious"
