"""Every constant of `frozen_clip` that was chosen by experiment, apart from its settings in `recipe.py`.

Checkpoints do not record these, so a change here changes the scores of every existing checkpoint.
"""

# The proposer's first weights
OBJECT_PRIOR = 0.01
FIRST_LOG_DISTANCE = 1.0  # from a cell to its box's sides, in strides
MAX_LOG_DISTANCE = 4.0
PROPOSER_STD = 0.002

# Which cells learn an object
CELLS_ACROSS = 5  # an object belongs to the levels where it spans this many cells, within a factor of two
POSITIVES = 9  # cells for each object
LEAST_REACH = 0.6  # strides from an object's centre, so that the smallest object has a cell too
# The cells with the highest (overlap + floor) ** power * score ** power * (limit - distance from the centre)
FIT_OVERLAP_FLOOR = 0.01
FIT_OVERLAP_POWER = 3
FIT_SCORE_POWER = 0.25
FIT_DISTANCE_LIMIT = 1.2

# The proposer's losses
TYPICAL_POSITIVES = 40  # an image's losses are divided by the mean of this and its own number of positives
PROPOSAL_BOX_WEIGHT = 2

# The box head
BOX_SIDE = 7  # cells that a region is pooled to
CONTEXT = 1.4  # the head sees this much more than a region, to find edges that lie outside it
FOURTH_LEVEL_SIDE = 96  # pixels; regions of this size are pooled at a stride of 16
DELTA_WEIGHTS = (5.0, 2.5)  # for a box's centre, and for its size
BOX_OUTPUT_STD = 0.001
BOX_WEIGHT = 4.0
# The head trains mostly on regions with this overlap. Shown more background, it would learn that novel
# objects are background too.
TOUCHING_IOU = 0.2
NEAR_IOU = 0.35  # a region learns to move to an object from this overlap
JITTER = 0.6  # objects, moved by random deltas of this size, are regions too
REGIONS_PER_JITTERED = 3
# The head judges a box by slope * overlap - offset, which rises around the 0.5 that counts as a hit.
QUALITY_SLOPE = 2
QUALITY_OFFSET = 0.5

# The classifier
CLASS_IOU = 0.5  # a region is an object from this overlap
CLIP_SIDE = 4  # cells that a region is pooled to
ADAPTER_SCALE = 1 / 32
ADAPTER_STD = 1e-5

# CLIP's own opinion
CLIP_SCALE = 50.0  # half CLIP's own, which is too sure of regions
CAPACITY = 1024  # reference texts; rarer classes than fit are scored as novel ones
SAME_TEXT = 0.99  # the cosine from which a query is taken to be a reference text
BACKGROUNDS = (
    *("background", "object", "person", "wall", "floor", "ceiling", "window", "door", "furniture", "cloth"),
    *("sky", "ground", "grass", "tree", "water", "snow", "road", "building", "fence", "sign"),
)

# Telling a whole object from a part, for novel queries
UNCLAIMED_POWER = 2  # how strongly a region that a trained class claims is held back
MARGIN = 0.3  # of a region's width and height, on each side, is its surroundings
TYPICAL_SHARE = 0.3  # a region keeps its score with this share of what CLIP sees in it and around it
WHOLENESS_POWER = 0.7
LEAST_CELLS = 1.5  # across; of a smaller region, CLIP sees mostly the surroundings

# A box within a better one for the same query, or around it
NESTED_SHARE = 0.8  # of the smaller box must lie within the larger
NESTED_FACTOR = 0.7  # multiplies the lower score
