"""Constants of kernel regression."""

from typing import NamedTuple

FEWEST_FOR_SELECTION = 5  # rows
FARTHEST_X, FARTHEST_Y = 1e9, 1e12  # robust scales from the centre; squares must fit float32
FARTHEST_FIT = 2.0  # half-ranges of y: a steep edge of the data must not run far into a hole
MARGIN_SPACINGS, MARGIN_SHARE = 5, 0.1  # how far the fit continues beyond the data
LARGEST_LEVERAGE = 25.0  # a term that extrapolates more wildly than this is faded out
# XLA splits a longer sum into several CPU kernels. Up to its square, a search compares all keys.
SEARCH_FAN = 32
ROWS_PER_EDGE = 8  # evenly spaced rows from which the edges of cells are placed

# Beyond so many rows, cells are summed by tiles of rows: a CPU scatters ten times as slowly as it
# adds. A tile has two sides, so that neither is longer than `SEARCH_FAN`.
TILED_ROWS, TILE = 32_768, (4, 32)

# A fit at given bandwidths.
EXACT_ROWS, EXACT_SURFACE_ROWS = 4096, 8192  # up to here only tied rows are merged
CELLS_PER_REACH = 256  # on each side of a point, for the widest window that shares the cells
SHARED_RATIO, CELL_WIDTHS = 4, 8  # bandwidths within this ratio share cells, of so many widths
QUANTILE_CUTS = 256  # further cuts at quantiles of x, for data that crowd a part of the window

# Selectors on a grid. Their cost is the square of the cells, so small samples are padded less.
GRID_BANDWIDTHS, SURFACE_BANDWIDTHS = 32, 14
GRID_EXACT_ROWS, GRID_CELLS, SURFACE_CELLS = 1024, 512, 729
TIGHT_ROWS, TIGHT_STEP = 128, 8
# Far x on a surface set neither its scale, beyond this many ranges of the middle 80% from them,
# nor its grid, beyond this many deviations.
WINSORISED, SURFACE_SPAN = 1.0, 8.0
WIDEST_GRID = 3000  # the greatest bandwidth over the least
# The resamples' covariance is the cheaper way to Kim's risk for many curves on few cells (1.6x).
COVARIANCE_CURVES, COVARIANCE_CELLS = 32, 256

# The adaptive fit. Its cells grow with the cube root of n, so they cost less than the rows do.
FEWEST_CELLS, MOST_CELLS, ROWS_AT_FEWEST_CELLS = 256, 1024, 20_000
NODES_PER_CELL, FEWEST_NODES = 0.75, 48
ADAPTIVE_BANDWIDTHS = 16
NODES_PER_BLOCK = 6  # that read the same slab of cells
# Entries in a slab, at the fewest cells and above: merging moves a fit by 0.08 and 0.03 errors.
SHORT_SLAB, LONG_SLAB = 32, 64
FINEST_CELLS = 6  # near a node, that set the least bandwidth
FEWEST_ENTRIES = 5  # in a window
RISK_GROUPS = 96  # more nodes than this are averaged in groups before the risk is smoothed
FEWEST_CURVES = 64  # in a chunk; fewer make poor matrix products
FEWEST_REPLICATES = 1.9  # at a level on average, for the curve through their means to be tried
LACK_OF_FIT = 3.0  # standard errors from which the means of replicates overrule the fit
RESIDUAL_POWER = 1.3  # of 1 - leverage; 1 for a projection, and 1.2 for a fixed local line

# Zooming in. A shortfall is a squared standard score, so chance does not reach these.
CELL_SHORTFALL, PART_SHORTFALL = 25.0, 3.5  # of one cell; and on average over a part
NARROW_FIT, NARROW_SHARE = 0.2, 0.3  # above this weight in its own fit, a cell needs this share
LEAST_SHORTFALL = 1e-4  # of y's half-range: smaller residuals are not worth a closer look
MOST_ZOOMS, NODES_PER_ROW = 64, 3
# Errors look dependent from so many cells on, if the evidence is this large, and this large times
# the root of their number. Independent errors pass that in about 2% of samples.
FEWEST_FOR_DEPENDENCE, LEAST_DEPENDENCE, DEPENDENCE_SCORE = 50, 0.2, 3.8

# Equal rows are copies if y fails to change in so many levels where it should, or if this share of
# the distinct rows have a y of their own and rows come fewer times than this.
EXPECTED_CHANGES, UNSHARED_VALUES, MOST_MIXED_COPIES = 5, 2 / 3, 3.5
# Beyond `TILED_ROWS`, so small a share of ties may be float32's doing, and is left in its order.
RARE_TIES = 0.1

NEARBY_GAPS = 10  # on each side, that set the typical gap between cells
LONGEST_GAP = 8.0  # in typical gaps: a hole draws no more nodes than this
BRIDGED_HOLES = (0.5, 0.7)  # of the range: over these lengths, a chord takes over from the fit
EVEN_SHARE = 0.25  # of the nodes, spread evenly whatever the data
UNEVEN_PIECES = 3.0  # a ratio of neighbouring pieces beyond which the short one's slope is noise

# The noise. The fewer the rows, the more of the curve would pass for noise in low differences.
FOURTH_DIFFERENCE_ROWS, SECOND_DIFFERENCE_ROWS = 256, 8192
VARIANCE_WIDTHS = (0.04, 0.09, 0.22, 10.0)  # as shares of the cells
POOLED_ROWS = 100  # what the smooth variance is worth beside a cell's own rows

# Bands.
FEWEST_RESAMPLES = 20
BAND_CELLS = 2048  # more rows are merged
WIDEST_WINDOW = 0.27  # the greatest share of the rows' mass, weighed by the kernel: a fifth of x
FEWEST_IN_WINDOW = 8.0  # rows, weighed likewise, unless the fit itself rests on under half as many
CUBIC_WINDOW = 1.875  # a local cubic's over that of a local line with the same leverage
UNDERSMOOTHING = 0.65  # of the bandwidth, for a derivative or a surface
WINDOW_STEPS = 28  # bandwidths at which the mass in a window is measured
COUNT_NOISE = 0.1  # of a step of y: smaller residuals are no evidence of a smaller variance

# Dependent errors.
DEPENDENCE_ROUNDS, FIRST_EFFECT = 3, 1e3  # the first fit takes the noise for so many times larger
LENT_CLUSTERS = 10.0  # what the effect of clusters overall is worth beside those in a window
MOST_CLUSTERS, CLUSTER_BINS, FEWEST_CLUSTER_BINS = 256, 64, 4

# robust=True.
TRIMMING, OUTLIER_CUTOFF, OUTLIER_ROUNDS = 0.7, 3.3, 3
MEDIAN_WINDOW, SCALE_WINDOW = 9, 40  # rows in the running median, and in the running scale


class Round[T](NamedTuple):
    """The constants of a round of the adaptive rule."""

    sharpness: T  # of the soft minimum
    power: T  # to which the relative risk is raised
    variance_weight: T  # in the risk; above 1 it favours wide windows
    width: T  # of the smoothing along x, as a share of the nodes
    freedom_penalty: T  # on local degrees of freedom
    shrinkage: T  # towards the first pilot's choice


class Tuning(NamedTuple):
    """Constants of the adaptive rule, from examples/studies/tune_adaptive.py."""

    penalty: float  # per degree of freedom of the first pilot
    sharpness: float  # of that pilot's soft minimum
    tolerance: float  # the excess in its score at which the shrinkage starts
    cubic: float  # prior log odds against the higher degree
    rounds: Round[tuple[float, ...]]  # each constant for the three rounds, at `TUNED_ROWS`
    slope_rounds: Round[tuple[float, ...]]  # the same for a derivative's two further rounds
    growth: Round[float]  # the power of n with which each constant changes


TUNED_ROWS, TUNED_RANGE = 100, (50, 4000)
TUNING = Tuning(
    penalty=2.67,
    sharpness=0.224,
    tolerance=0.303,
    cubic=0.138,
    rounds=Round(
        sharpness=(7.74, 2.44, 9.77),
        power=(8.02, 10.6, 0.141),
        variance_weight=(1.55, 3.07, 0.645),
        width=(0.345, 0.15, 0.0495),
        freedom_penalty=(0.0659, 0.181, 0.000774),
        shrinkage=(0.179, 1.02, 0.0709),
    ),
    slope_rounds=Round(
        sharpness=(4.88, 2.06),
        power=(5.61, 0.635),
        variance_weight=(1.2, 2.6),
        width=(0.41, 0.0202),
        freedom_penalty=(0.102, 0.00185),
        shrinkage=(0.0594, 0.764),
    ),
    growth=Round(0.172, 0.0377, 0.156, -0.275, -0.442, -0.147),
)
