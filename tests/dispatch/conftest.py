from support.planning_gpu import device, library_first, queries  # noqa: F401 (fixtures)
