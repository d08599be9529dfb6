#!/bin/sh
# The runs that need a GPU, most important first. `make accelerator` calls this; running it again resumes.
set -eux
# cuDNN's attention against the plain form, gradients included, and the plan against a real peak.
JAX_PLATFORMS=cuda,cpu python -m pytest --noconftest tests/models/test_fused_attention.py
python -m benchmarks.peak
python -m experiments.sweep --config=configs/sweep_mix.py
python -m experiments.sweep --config=configs/sweep_order.py
python -m experiments.sweep --config=configs/sweep_sudoku.py
python -m experiments.sweep --config=configs/sweep_sverl.py:small --workdir=runs/sweep_sverl_larger \
    --config.testbed.layers=4 --config.testbed.width=256 --config.grpo.learning_rate=1e-4
python -m benchmarks.large_run
python -m benchmarks.compare zebra_large smol_large 1.7b --peers trl
