"""BatchNorm in training, fused with the residual sum and the activation that follow it."""
