# Every GPU that torch sees, with the settings of cuda1; without one, those of cpu.
device: auto
