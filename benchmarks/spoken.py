"""Has eSpeak NG read made-up sentences, for `generating_speed.py`.

    python benchmarks/spoken.py FOLDER

It writes talk.wav of ten minutes with its words in talk.txt, and the folders `build` and `other`.
"""

import io
import random
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np

from trtsmith.core.files import InMemory
from trtsmith.tasks.data import audio

RATE = 16000
WHO = "The teacher|My brother|Our neighbor|A young doctor|The old farmer|Her friend|The captain"
DID = "found|painted|carried|opened|bought|described|forgot|repaired|wanted|sold"
WHAT = "a small table|the red door|an empty box|the morning paper|a heavy bag|the green boat"
WHERE = "near the station|in the kitchen|behind the school|at the market|on the way home"
WHEN = "last week|before dinner|after the long winter|early in the day|during the holiday"


def speech(seconds: float, seed: int) -> tuple[np.ndarray, str]:
    """Return whole sentences, filled up with silence to this length, and their words."""
    chance, sound, said = random.Random(seed), np.zeros(0, np.float32), []
    while True:
        words = " ".join(chance.choice(each.split("|")) for each in (WHO, DID, WHAT, WHERE, WHEN))
        command = ["espeak-ng", "-v", "en-us", "-s", "160", "--stdout", f"{words}."]
        with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
            read = np.frombuffer(file.readframes(1 << 24), "<i2") / 32768, file.getframerate()
        longer = np.concatenate([sound, audio.decode(InMemory(0, read), RATE)])
        if (room := int(seconds * RATE)) < len(longer):
            return np.pad(sound, (0, room - len(sound))), " ".join(said)
        sound, said = longer, [*said, f"{words}."]


def save(path: Path, sound: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())


def main() -> None:
    folder, (sound, words) = Path(sys.argv[1]), speech(600, 0)
    save(folder / "talk.wav", sound)
    (folder / "talk.txt").write_text(words)
    lengths = {"build": (9, 22), "other": (29, 5, 9, 13, 18, 70)}
    for name, listed in lengths.items():
        for number, seconds in enumerate(listed):
            save(folder / name / f"{number}.wav", speech(seconds, 100 * len(listed) + number)[0])


if __name__ == "__main__":
    main()
