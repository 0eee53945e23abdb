from support.planning_gpu import device  # noqa: F401 (a fixture)
