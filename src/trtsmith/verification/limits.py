"""The numbers of the verdict, besides the tolerance and each metric. docs/verdict.md has them."""

SLACK = 5  # Times the tolerance or the rounding, for a part of a sample, as that is noisier.
MOST_ERROR = 0.25  # No slack reaches beyond it.
FAR = 20  # Values so many times smaller than others are on a scale of their own.
LEAST_VALUES = 8  # A scale cannot be told from fewer.
FLOOR = 0.02  # The share of a typical sample's norm that any sample's counts as, at least.
FEW_VALUES = 4  # A norm that no more values carry may be small by chance, and counts as typical.
NEGLIGIBLE = 1e-3  # What is so small a share of the usual size has no scale of its own.
IDLE = 10  # Times the large channels' error, for a value of a channel that is nearly always zero.
ROUNDINGS = 3  # The seeded runs that measure rounding.
FAITHFUL = 3  # A right engine may be so many times further off than those runs.
STEADY = 10  # The tolerance over what a sample may always differ from itself.
ENOUGH = 30  # So many unchanged answers show 90%. A stated task excuses on no less.
QUANTIZED = 1.5  # Times what those runs do, as the least default tolerance of a quantized source.


def with_slack(tolerance: float) -> float:
    """Widen a tolerance for a noisier part, but never so far that the part could be ruined."""
    return min(SLACK * tolerance, max(tolerance, MOST_ERROR))
