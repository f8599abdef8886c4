"""Numbers that every backend must share."""

NORM_EPS = 1e-6
HALF_MIN = 2.0**-24
HALF_MAX = 65504.0
TINY = 1e-30  # a divisor below this counts as zero
ROUNDER = 1.5 * 2**23  # adding this leaves a float no bits for a fraction, and a small whole number in its low bits

COLUMN_SHARE = 1 / 32  # splits the state's magnitude between r and c, so that neither underflows
# A flush takes its column scales from up to this many rows, so that the others go through in one pass. The floor, a
# share of the mean scale, covers what those rows miss. 32 rows cost about 4% in KL, and 16 about 9%.
SAMPLE_ROWS = 32
SAMPLE_FLOOR = 1 / 16
PEAK_OVER_MEAN = 3.0  # of a row's values, roughly
ROUNDING_VARIANCE = 1 / 12  # of an error spread evenly over one level
# A flush that keeps its scales leaves a decay above this in FP32. Folded into an FP16 scale, a slow one would be lost.
CARRY_ABOVE = 0.5
# The readout fit puts a row's top level at this share of its largest value. Wider rows are not clipped.
CLIP = {2: 0.55, 4: 0.875}
