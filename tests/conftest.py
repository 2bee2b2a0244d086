"""Tests run side by side, where torch's own threads would only wait for one another."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
