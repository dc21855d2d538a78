import os

# Test models are tiny and test processes many, so a second thread in each only gets in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
