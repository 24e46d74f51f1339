import os
import queue

from hotslice.storage.flusher import Flusher

MIB = 1 << 20


def test_only_mid_sized_files_are_flushed_and_a_lost_one_stops_nothing(tmp_path, monkeypatch):
    flushed, flusher = queue.SimpleQueue(), Flusher()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.put(os.read(descriptor, 9)))
    flusher.add(tmp_path / "lost", 4 * MIB)
    for name, size in {"small": 4 * MIB - 1, "large": 128 * MIB, "usual": 4 * MIB}.items():
        (tmp_path / name).write_text(name)
        flusher.add(tmp_path / name, size)
    assert flushed.get(timeout=8) == b"usual"
    flusher.close()
