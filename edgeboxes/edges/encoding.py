"""How the network's outputs are encoded. Training and inference share these constants."""

EDGE_CELL = 4  # The edge output has one channel for each pixel of a 4×4 cell.
SEED_STRIDES = (8, 16, 32, 64)
EDGE_OUTPUT = "edges"
SEED_OUTPUTS = tuple(f"seeds{stride}" for stride in SEED_STRIDES)

# A seed cell has the distances from its centre to the left, top, right and bottom sides, then the
# logits of its score and of its confidence.
SEED_CHANNELS = 6
# A distance is stride × DISTANCE_UNIT × exp(value × DISTANCE_SCALE).
DISTANCE_UNIT, DISTANCE_SCALE = 2.0, 0.25

# Every output is a byte, which stands for the value (byte − OUTPUT_ZERO) × OUTPUT_SCALE.
OUTPUT_ZERO, OUTPUT_SCALE = 160, 1 / 16
