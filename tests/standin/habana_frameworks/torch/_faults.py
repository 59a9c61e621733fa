"""STANDIN_BREAK names kernels that give a wrong result. device.cpp adds log1p."""

import os


def unless_broken(kernel, value):
    return 2 * value if kernel in os.environ.get("STANDIN_BREAK", "").replace(",", " ").split() else value
