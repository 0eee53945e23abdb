from support.planning_gpu import device, follow, library_first, queries  # noqa: F401 (fixtures)
