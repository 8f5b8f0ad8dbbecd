"""The multi-scale CNN in Keras 3, at batch 100: keras_multiscale.py FEATS.npy EPOCHS"""

import csv
import sys
from pathlib import Path

import keras
import numpy as np
import torch

# What emocnn's enable_fast_matmul does, so that the peer has it too.
if (flags := torch.cpu.get_capabilities()).get("avx512_bf16") and not flags.get("amx_bf16"):
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"

path, epochs = Path(sys.argv[1]), int(sys.argv[2])
values = np.load(path)
grids = ((values - values.mean(0)) / (values.std(0) + 1e-9)).reshape(-1, 2, 16, 12)
rows = csv.DictReader(path.with_suffix(".index.csv").read_text().splitlines())
classes, targets = np.unique([row["label"] for row in rows], return_inverse=True)

grid = inputs = keras.Input((16, 12, 2))
for filters, max_kernel_size, stride in ((40, 9, 2), (30, 7, 1), (20, 5, 1), (10, 3, 1)):
    grid = keras.layers.Maximum()(
        [
            keras.layers.Conv2D(filters, size, stride, "same", activation="relu")(grid)
            for size in range(1, max_kernel_size + 1, 2)
        ]
    )
model = keras.Model(inputs, keras.layers.Dense(len(classes))(keras.layers.Flatten()(grid)))
model.compile(keras.optimizers.Adam(0.002), keras.losses.SparseCategoricalCrossentropy(True))
model.fit(grids.transpose(0, 2, 3, 1), targets, 100, epochs, verbose=0, validation_split=0.13)
