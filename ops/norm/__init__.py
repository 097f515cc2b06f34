"""BatchNorm, LayerNorm, GroupNorm, GRN and parallel depthwise branches, each fused with what follows it."""
