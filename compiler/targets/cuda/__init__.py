from dataclasses import replace
from padc.targets.cpu import TARGET as CPU

TARGET = replace(CPU, iree_flags=["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"])
