import time
from concurrent.futures import ThreadPoolExecutor

from sparkport.runtime.locking import locked


def test_lock_owners_take_turns_and_leave_nothing(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")

    def add(_):
        with locked(tmp_path, "waiting"):
            seen = int(count.read_text())
            time.sleep(0.02)
            count.write_text(str(seen + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert count.read_text() == "12" and list(tmp_path.iterdir()) == [count]
