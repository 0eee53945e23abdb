from support.planning_gpu import device, no_skinny, queries  # noqa: F401 (fixtures)
