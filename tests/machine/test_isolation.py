import json


def test_the_processes_of_another_driver_are_not_ours(make_machine):
    """Each machine has strays and unattributed memory, and nodes with the same names."""
    machines = [make_machine(), make_machine()]
    workers = []
    for machine in machines:
        job = machine.hold(512, workers=2)
        job.kill()
        job.wait()
        workers.append(sorted(each.pid for each in machine.processes()))
    for machine, own in zip(machines, workers, strict=True):
        snapshot = json.loads(machine.run(["jupyter-gpumem", "--json"], check=True).stdout)
        assert [holder["pids"] for holder in snapshot["holders"]] == [own]
