import tarfile

from tools import released_fixtures


def test_an_archive_says_nothing_of_its_machine(tmp_path):
    for name in ("config.json", "checkpoints/1/commit_success.txt", "tensorboard/events.host", "report.html"):
        (tmp_path / "runs/one" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "runs/one" / name).write_text("{}" if name == "config.json" else str(tmp_path))
    released_fixtures.pack(tmp_path / "runs", tmp_path / "runs.tar.xz")
    with tarfile.open(tmp_path / "runs.tar.xz") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
        assert not any(member.uname for member in archive)
    assert files == {"one/config.json": b"{}", "one/checkpoints/1/commit_success.txt": b""}
