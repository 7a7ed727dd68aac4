"""MetaSchedule's databases, as tests/logs/metaschedule/make.py wrote them."""

import tarfile

from tests.support.logged import ROOT


def unpacked(name, folder):
    (folder / name).mkdir()
    with tarfile.open(ROOT / "tests/logs/metaschedule/databases.tar.xz") as archive:
        for member in archive:
            if member.name.startswith(f"{name}/"):
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder / name
