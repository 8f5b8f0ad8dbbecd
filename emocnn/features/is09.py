"""The layout and column names of openSMILE's INTERSPEECH 2009 (IS09) feature set."""

# openSMILE's name -> display name.
DESCRIPTORS = {
    "pcm_RMSenergy_sma": "energy",
    **{f"pcm_fftMag_mfcc_sma[{order}]": f"MFCC {order}" for order in range(1, 13)},
    "pcm_zcr_sma": "zero-crossing rate",
    "voiceProb_sma": "voicing",
    "F0_sma": "pitch",
}
FUNCTIONALS = {
    "max": "maximum",
    "min": "minimum",
    "range": "range",
    "maxPos": "time of maximum",
    "minPos": "time of minimum",
    "amean": "mean",
    "linregc1": "slope",
    "linregc2": "offset",
    "linregerrQ": "regression error",
    "stddev": "standard deviation",
    "skewness": "skewness",
    "kurtosis": "kurtosis",
}
GRID_SHAPE = (2, len(DESCRIPTORS), len(FUNCTIONALS))  # The first axis is static or delta.
FEATURE_COUNT = 384
ENERGY_INDEX, VOICING_INDEX, PITCH_INDEX = 0, 14, 15
MFCC_SLICE = slice(1, 13)
FRAME_SAMPLES = 400
COLUMNS = tuple(
    f"{descriptor.replace('_sma', suffix)}_{functional}"
    for suffix in ("_sma", "_sma_de")
    for descriptor in DESCRIPTORS
    for functional in FUNCTIONALS
)
DESCRIPTIONS = tuple(
    f"{descriptor}{suffix} {functional}"
    for suffix in ("", " delta")
    for descriptor in DESCRIPTORS.values()
    for functional in FUNCTIONALS.values()
)
