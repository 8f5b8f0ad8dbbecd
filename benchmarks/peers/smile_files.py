"""IS09 of a directory with the opensmile package: smile_files.py DIRECTORY OUTPUT WORKERS"""

import sys
from pathlib import Path

import numpy as np
import opensmile

if __name__ == "__main__":
    directory, output, worker_count = sys.argv[1:]
    smile = opensmile.Smile(
        opensmile.FeatureSet.IS09,
        opensmile.FeatureLevel.Functionals,
        sampling_rate=16_000,
        resample=True,
        mixdown=True,
        num_workers=int(worker_count),
    )
    np.save(output, smile.process_files(sorted(map(str, Path(directory).glob("*.wav")))).to_numpy())
