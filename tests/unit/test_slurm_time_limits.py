from tflaunch.backends.slurm.batch import seconds


def test_time_limits_are_read_as_slurm_reads_them():
    limits = {
        "5": 300,
        "5:06": 306,
        "1:02:03": 3723,
        "1-2": 93600,
        "1-2:03": 93780,
        "1-2:03:04": 93784,
        "infinite": None,
    }
    assert {limit: seconds(limit) for limit in limits} == limits
