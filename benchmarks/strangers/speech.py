"""Speech from the program espeak-ng."""

import io
import subprocess
import wave

import numpy as np

RATE = 16000


def spoken(text: str) -> np.ndarray:
    from scipy.signal import resample_poly

    sound = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", text])
    with wave.open(io.BytesIO(sound)) as file:
        levels = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        return resample_poly(levels, RATE, file.getframerate())
