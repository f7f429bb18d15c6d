"""Workers that a dead job has left, and all that merely looks like them."""

import psutil
import pytest

from tests.machine.scenes import Place, alive, codes, container, end, holder_of
from tests.support import CONTEXT, GIB, MIB, wait_for

DAEMON = "daemonise(); hold(512); tell([os.getpid(), fork(), fork()]); rest()"


def test_a_killed_jobs_workers_are_one_stray_and_stopping_it_returns_the_memory(host, machine):
    healthy = host.job("hold(512); tell([os.getpid(), fork(), fork()]); rest()", "healthy.py")
    workers = host.killed_job()
    snapshot = host.snapshot()
    [device], [stray] = snapshot["devices"], [each for each in snapshot["holders"] if each["stray"]]
    assert (stray["pids"], stray["state"], stray["actions"]) == (workers, "idle", ["stop"])
    assert device["unattributed"] == 2 * GIB + CONTEXT
    assert stray["bytes"] is None
    assert stray["devices"][device["uuid"]]["source"] == "unattributed"
    text = host.gpumem()
    assert "workers of python train.py  up to 2.3 GiB  stray" in text
    assert "These 4 workers were forked by a job that has died" in text

    said = host.gpumem("kill", "--strays", "--yes")
    preview, outcome = said.split("Ended")
    assert f"(pids {', '.join(map(str, workers))})  up to 2.3 GiB" in preview
    assert "The GPU got back 2.3 GiB." in outcome
    assert alive(*workers, *healthy) == healthy
    assert machine.gpus()[0]["used"] == 512 * MIB + CONTEXT
    assert host.gpumem("kill", "--strays", "--yes") == "There are no strays.\n"


def test_a_worker_that_ignores_sigterm_gets_sigkill(host):
    stubborn, *_ = workers = host.killed_job("[fork(ignore_sigterm), fork(), fork(), fork()]")
    said = host.gpumem("kill", "--strays", "--yes")
    assert f"SIGTERM was ignored by pid {stubborn}, so SIGKILL followed." in said
    assert "got back 2.3 GiB" in said
    assert not alive(*workers)


def test_strays_are_grouped_by_job_and_a_bulk_stop_leaves_one_that_works(host):
    idle = host.killed_job("[fork(), fork()]", mib=512)
    working = host.killed_job("[fork(), fork(then=spin)]", mib=1024)
    assert sorted(each["pids"] for each in host.strays()) == sorted([idle, working])
    said = host.gpumem("kill", "--strays", "--yes")
    assert "it is still working" in said
    assert "got back 812 MiB" in said
    assert alive(*idle, *working) == working
    assert "Nothing was ended" in host.gpumem("kill", "--strays", "--yes", status=3)
    host.gpumem("kill", working[0], "--yes")
    assert not alive(*working)


def test_a_worker_whose_main_thread_has_exited_is_found_and_ended(host):
    workers = host.killed_job("[fork(then=end_main_thread), fork()]")
    wait_for(lambda: psutil.STATUS_ZOMBIE in {psutil.Process(pid).status() for pid in workers})
    [stray] = host.strays()
    assert (stray["name"], stray["pids"]) == ("workers of python train.py", workers)
    assert "got back 2.3 GiB" in host.gpumem("kill", "--strays", "--yes")
    assert not alive(*workers)


def test_a_job_whose_main_thread_has_exited_keeps_its_memory_and_workers(host):
    pids = host.job("hold(512); tell([os.getpid(), fork(), fork()]); end_main_thread()")
    wait_for(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_ZOMBIE)
    [holder] = host.snapshot()["holders"]
    assert (holder["name"], holder["pids"]) == ("python train.py", sorted(pids))
    assert (holder["bytes"], holder["stray"]) == (512 * MIB + CONTEXT, None)


def test_healthy_jobs_are_never_strays_although_memory_is_unattributed(host):
    workers = host.killed_job()
    others = [
        *host.job("hold(64); tell([os.getpid(), fork(), fork()]); rest()", "healthy.py"),
        host.holder(64, "nohup.py", through=["sh", "-c", 'nohup "$@" 2>&1 &', "sh"]),
        *host.job(DAEMON, "daemon.py"),
        host.job("daemonise(); start_cuda(); tell(); rest()", "no_context_yet.py"),
        host.job("import pynvml; daemonise(); pynvml.nvmlInit(); tell(); rest()", "monitor.py"),
    ]
    snapshot = host.snapshot()
    assert [each["pids"] for each in snapshot["holders"] if each["stray"]] == [workers]
    assert holder_of(snapshot, others[-1]) is None
    host.gpumem("kill", "--strays", "--yes")
    assert alive(*workers, *others) == others


@pytest.mark.parametrize("driver", [{}, {"pid_offset": 100_000}, {"hide_processes": 1}], ids=str)
def test_daemons_in_a_container_are_never_strays(make_machine, driver):
    inside = container(make_machine(**driver))
    daemon = inside.job(DAEMON, "daemon.py")
    ranks = inside.job("tell([fork(lambda: hold(64)) for _ in range(2)])", "launcher.py")
    snapshot = inside.snapshot()
    assert not any(holder["stray"] for holder in snapshot["holders"])
    assert holder_of(snapshot, daemon[0])["pids"] == sorted(daemon)
    assert all(holder_of(snapshot, pid) for pid in ranks)
    assert "There are no strays." in inside.gpumem("kill", "--strays", "--yes")


def test_strays_are_found_in_a_container_whose_driver_gives_its_pids(machine):
    inside = container(machine)
    workers = inside.killed_job()
    [suspect] = inside.snapshot()["holders"]
    assert (suspect["pids"], suspect["stray"], suspect["actions"]) == (workers, None, ["stop"])
    inside.holder()  # which proves that the driver lists what lives here
    assert [each["pids"] for each in inside.strays()] == [workers]
    assert "got back 2.3 GiB" in inside.gpumem("kill", "--strays", "--yes")


def test_a_lone_orphan_is_a_possible_holder_and_is_stopped_by_its_pid(host):
    [worker] = host.killed_job("[fork()]")
    [holder] = host.snapshot()["holders"]
    assert holder["stray"] is None
    assert "may hold some of the unattributed memory" in holder["note"]
    assert "name its pid" in host.gpumem("kill", "--strays", "--yes")
    assert "got back 2.3 GiB" in host.gpumem("kill", worker, "--yes")


def test_a_lone_orphan_of_a_shells_job_is_a_stray_once_the_driver_lists_a_job(host):
    host.holder(name="other.py")
    shell = ["sh", "-c", '"$@"; sleep 600', "sh"]
    job, worker = host.job("hold(512); tell([os.getpid(), fork()]); rest()", through=shell)
    end(job)
    assert [each["pids"] for each in host.strays()] == [[worker]]


def test_polls_follow_strays_as_they_come_and_go_and_scan_only_then(host):
    poll = host.watch()
    poll("setattr(sys.modules['jupyter_gpumem.machine.processes.scanner'], 'SCAN_SECONDS', 1e9)")

    def strays():
        return {tuple(each["pids"]): each["state"] for each in poll()["holders"] if each["stray"]}

    job, worker = host.job("hold(512); tell([os.getpid(), fork()]); rest()")
    assert not strays()
    end(job)
    assert list(strays()) == [(worker,)]
    later = tuple(host.killed_job("[fork(), fork()]"))
    wait_for(lambda: strays() == {(worker,): "idle", later: "idle"})
    end(worker)
    wait_for(lambda: list(strays()) == [later])
    scans = poll("monitor.scanner.scans")
    poll()
    assert poll("monitor.scanner.scans") == scans


@pytest.mark.parametrize(
    "fault", [{"lost": 1}, {"list_error": 999}, {"bad_pids": 1}, {"hide_usage": 1}], ids=str
)
def test_no_workers_are_strays_where_the_driver_might_leave_a_job_out(make_machine, fault):
    host = Place(make_machine(gpus=2))
    host.holder(name="other.py")
    host.killed_job()
    host.job("tell([fork(lambda: hold(64, 1)) for _ in range(2)])", "launcher.py")
    assert len(host.strays()) == 1
    host.machine.set(**fault)
    assert not host.strays()


def test_a_dead_job_that_is_still_listed_is_unattributed_and_its_workers_are_strays(make_machine):
    host = Place(make_machine(list_dead=1))
    workers = host.killed_job()
    snapshot = host.snapshot()
    assert not codes(snapshot)
    assert snapshot["devices"][0]["unattributed"] == 2 * GIB + CONTEXT
    assert [(each["pids"], bool(each["stray"])) for each in snapshot["holders"]] == [
        (workers, True)
    ]
    assert "listed under no process" in host.gpumem()
    assert "got back 2.3 GiB" in host.gpumem("kill", "--strays", "--yes")


def test_the_processes_of_another_driver_are_not_ours(make_machine):
    """Each machine has strays and unattributed memory, and nodes with the same names."""
    hosts = [Place(make_machine()), Place(make_machine())]
    workers = [host.killed_job() for host in hosts]
    for host, own in zip(hosts, workers, strict=True):
        assert [holder["pids"] for holder in host.snapshot()["holders"]] == [own]
    hosts[0].gpumem("kill", workers[1][0], "--yes", status=3)
    hosts[0].gpumem("kill", "--strays", "--yes")
    assert alive(*workers[0], *workers[1]) == workers[1]
