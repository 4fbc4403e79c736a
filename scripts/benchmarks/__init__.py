"""The benchmarks behind docs/performance.md.

cases.py lists the rows, command.py picks some, and harness.py gives each a process of its own. There, worker.py calls
the case's function, which is in steps.py, trainers.py or kernels.py, and bench.py times it.
"""
