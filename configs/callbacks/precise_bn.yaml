precise_bn:
  _target_: widekernel.training.callbacks.batch_statistics.PreciseBatchNorm
  batches: 200  # on each rank, and at most an epoch
