import os
import tempfile
import threading

import pytest

from autosched.measure import turns


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_FOLDER", str(tmp_path))
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 600)


def waiter_for(device):
    """Each turn opens the file for itself, so a thread waits as another process would."""

    def take_a_turn():
        with turns.turn_on(device):
            pass

    (thread := threading.Thread(target=take_a_turn, daemon=True)).start()
    return thread


def ends(thread, within=60):
    thread.join(within)
    return not thread.is_alive()


def test_a_turn_holds_up_others_on_its_own_device_only():
    with turns.turn_on("first"):
        same, other = waiter_for("first"), waiter_for("second")
        assert ends(other) and not ends(same, 0.2)
    assert ends(same)


def test_a_turn_that_never_ends_is_waited_for_only_so_long(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.01)
    with turns.turn_on("first"):
        assert ends(waiter_for("first"))


def test_work_goes_ahead_where_no_lock_can_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_FOLDER", str(tmp_path / "missing"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with turns.turn_on("first"):
        assert ends(waiter_for("first"))


def test_another_user_can_share_the_lock(tmp_path, monkeypatch):
    """Whose TMPDIR is another, and to whom Linux refuses O_CREAT on a file that is there."""
    open_file, mask = os.open, os.umask(0o077)

    def protected(path, flags, *rest):
        if flags & os.O_CREAT and not flags & os.O_EXCL and os.path.exists(path):
            raise PermissionError
        return open_file(path, flags, *rest)

    monkeypatch.setattr(os, "open", protected)
    with turns.turn_on("first"):
        os.umask(mask)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "theirs"))
        assert (tmp_path / "autosched-first.lock").stat().st_mode & 0o044 == 0o044
        assert not ends(waiter := waiter_for("first"), 0.2)
    assert ends(waiter)


def test_the_earliest_of_the_waiting_candidates_goes_next():
    queue, order = turns.Queue(), []

    def take(number):
        with queue.turn(number):
            order.append(number)

    threads = [threading.Thread(target=take, args=[number]) for number in (3, 1, 4, 2)]
    with queue.turn(0):
        for thread in threads:
            thread.start()
        while len(queue._waiting) <= len(threads):
            threads[0].join(0.01)
    for thread in threads:
        thread.join()
    assert order == [1, 2, 3, 4]
