"""CPU kernels in C, compiled at first use for the machine that they run on."""
