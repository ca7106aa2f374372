"""Running an artifact on an AMD GPU, or on an emulator of one."""
