"""The `hopper` backend."""
from fuselt._backends.hopper.launch import add_launch
from fuselt._backends.hopper.tiles import HopperConfig, Tile
from fuselt._plan.builder import Backend


class Hopper(Backend):
    name = "hopper"
    Config = HopperConfig
    can_save = True
    is_tunable = True

    def propose(self, context, problem):
        return None

    def emit(self, builder, problem, config):
        kind, size = config.tile.split()
        add_launch(builder, problem, Tile(*map(int, size.split("x")), kind[0] == "p"), config)
