"""Sample mixes: choose a donor, align it, match its intensities, and find positions for its lesion.

`augctl.ops.mix` applies the resulting steps, so replay does not depend on this package.
"""
