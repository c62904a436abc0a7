"""Limits on the input. Each is far above real use, and is checked before any work starts."""

# Replay depends on these values. A lower limit rejects files that a released manifest refers to, and
# the node count also sets the resolution at which several warps are fitted by one displacement field.
MAX_VOXELS = 2**31 - 1  # per file; the kernel's indices are 32 bits wide
MAX_AXIS_LENGTH = 2**18  # voxels; the kernel's coordinates are float32
MAX_FIELD_NODES = 2**21  # of any displacement field
MAX_TEXT_BYTES = 64 * 2**20  # of a recipe, dataset.json, CSV, list of cases or NIfTI header

MAX_NODES_PER_AXIS = 64  # of an elastic grid
MAX_ZOOM = 1_000_000  # the combined factor by which a sample's steps may shrink or enlarge it
MAX_STEPS = 100  # per recipe, including those inside `one_of`
MAX_SAMPLES = 1_000_000  # per run
MAX_OUTLINE_PIXELS = 2**25  # the rows that the edges of one structure cross, when it is converted
MAX_BALANCE_FACTOR = 4  # With `balance`, a case hosts at most this multiple of the even allocation.
