"""A figure of the method's stages on one image, and an HTML report on an output."""

# Written in the first bytes of each file, to mark it as safe to overwrite.
GENERATOR = "edgeboxes show"
