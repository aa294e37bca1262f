"""The watch for other work, on a made-up machine with a made-up clock."""

from types import SimpleNamespace

import pytest

from specplan.hardware import busy


class Machine:
    """Eight cores, of which this process may use the first four."""

    def __init__(self):
        self.now_s, self.own_s = 0.0, 0.0
        self.utilization = lambda: 0
        self.work(0)

    def sleep(self, time_s):
        self.now_s += time_s

    def work(self, time_s, own=0, others=0, stolen=0, elsewhere=0):
        """Each load is in cores."""
        self.now_s += time_s
        self.own_s += own * time_s
        ours = SimpleNamespace(user=(own + others) * time_s / 4, steal=stolen * time_s / 4, idle=1e3 * time_s)
        self.cores = [ours] * 4 + [SimpleNamespace(user=elsewhere * time_s / 4)] * 4


@pytest.fixture
def machine(monkeypatch):
    made = Machine()
    process = SimpleNamespace(cpu_affinity=lambda: range(4), cpu_times=lambda: (made.own_s, 0, 0, 0, 1e6))
    system = SimpleNamespace(Process=lambda: process, cpu_times=lambda percpu: made.cores)
    monkeypatch.setattr(busy, "psutil", system)
    monkeypatch.setattr(busy, "time", SimpleNamespace(monotonic=lambda: made.now_s, sleep=made.sleep))
    monkeypatch.setattr(busy, "gpu_utilization", lambda uuid: made.utilization())
    return made


@pytest.mark.parametrize(
    ("gpu", "load", "said"),
    [
        (None, {"own": 4}, None),
        (None, {"own": 3.8, "others": 0.2}, None),
        (None, {"own": 4, "elsewhere": 4}, None),
        (None, {"own": 3, "others": 1}, "1.0 of its 4 CPU cores"),
        (None, {"own": 2, "stolen": 2}, "2.0 of its 4 CPU cores"),
        ("uuid", {"own": 1, "others": 2}, None),
        ("uuid", {"own": 0.5, "others": 3.5}, "3.5 of its 4 CPU cores"),
    ],
)
def test_only_other_work_on_the_cores_that_we_need_is_reported(machine, gpu, load, said):
    watch = busy.BusyWatch(gpu)
    machine.work(40, **load)
    assert [said in warning for warning in watch.warnings()] == ([True] if said else [])


def test_our_own_work_on_the_gpu_is_not_taken_for_anothers(machine):
    watch = busy.BusyWatch("uuid")
    machine.work(40, own=1)
    machine.utilization = lambda: max(41 - machine.now_s, 0)  # an average over the last second
    assert watch.warnings() == []


@pytest.mark.parametrize("at_start", [True, False])
def test_a_gpu_that_is_busy_at_either_end_is_reported(machine, at_start):
    machine.utilization = lambda: 0.6 if (machine.now_s < 20) == at_start else 0
    watch = busy.BusyWatch("uuid")
    machine.work(40, own=1)
    assert ["GPU 60% busy" in warning for warning in watch.warnings()] == [True]


def test_a_driver_that_does_not_tell_gives_no_warning(machine):
    machine.utilization = lambda: None
    assert busy.BusyWatch("uuid").warnings() == []
